//! Pushes blobs and manifests. A blob is uploaded in a single PUT, as containerd does it, which every registry accepts.

use std::{fmt, time::Duration};

use reqwest::{
    Body, Method, Response,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION},
};
use url::Url;

use super::{
    Error, Remote,
    document::header,
    transport::{Message, next_piece},
};
use crate::oci::{Digest, Manifest, Reference};

const PATIENCE: Duration = Duration::from_secs(120);
/// The slowest upload rate that the time limit allows for, in bytes a second.
const SLOWEST: u64 = 256 << 10;

pub struct Pusher(Remote);

impl Pusher {
    pub fn new(remote: &Remote) -> Self {
        Self(remote.for_pushing())
    }

    /// Returns a remote that reads with the push token. Some registries need that for a repository that does not exist
    /// yet.
    pub fn remote(&self) -> &Remote {
        &self.0
    }

    pub async fn has_blob(&self, digest: &Digest) -> Result<bool, Error> {
        Ok(self.0.send(&Method::HEAD, self.0.url("blobs", digest), &HeaderMap::new()).await?.status().is_success())
    }

    pub async fn put_blob(&self, digest: &Digest, size: u64, body: &(dyn Fn() -> Body + Sync)) -> Result<(), Error> {
        let empty = HeaderMap::from_iter([(CONTENT_LENGTH, 0.into())]);
        let started = accepted(self.0.send(&Method::POST, self.0.url("blobs", "uploads/"), &empty).await?).await?;
        let target = header(started.headers(), LOCATION).and_then(|location| started.url().join(location).ok());
        let mut target = target.ok_or_else(|| Error::unusable("it gave no valid Location for the upload"))?;
        target.query_pairs_mut().append_pair("digest", &digest.to_string());
        self.put(target, "application/octet-stream", size, body).await
    }

    pub async fn put_manifest(&self, reference: &Reference, manifest: &Manifest) -> Result<(), Error> {
        let (url, size) = (self.0.url("manifests", reference), manifest.bytes.len() as u64);
        self.put(url, &manifest.media_type, size, &|| manifest.bytes.clone().into()).await
    }

    async fn put(&self, url: Url, media_type: &str, size: u64, body: &(dyn Fn() -> Body + Sync)) -> Result<(), Error> {
        let media_type = HeaderValue::try_from(media_type).map_err(Error::unusable)?;
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type), (CONTENT_LENGTH, size.into())]);
        // The answer comes only after the whole body has been sent.
        let patience = PATIENCE + Duration::from_secs(size / SLOWEST);
        let message = Message { method: &Method::PUT, headers: &headers, body: Some(body), patience };
        accepted(self.0.send_with(message, url).await?).await.map(drop)
    }
}

impl fmt::Display for Pusher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

async fn accepted(mut response: Response) -> Result<Response, Error> {
    let status = response.status();
    match Error::from_status(status) {
        _ if status.is_success() => Ok(response),
        Error::NotFound | Error::Rejected(_) | Error::Denied(_) => {
            let body: serde_json::Value =
                serde_json::from_slice(&next_piece(&mut response).await?.unwrap_or_default()).unwrap_or_default();
            let is_code =
                |code: &&str| code.len() < 40 && code.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
            let code = body["errors"][0]["code"].as_str().filter(is_code).unwrap_or("no code");
            Err(Error::unusable(format!("it refused the push with status {status} ({code})")))
        }
        error => Err(error),
    }
}
