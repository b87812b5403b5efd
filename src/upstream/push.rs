//! Pushes blobs and manifests. A blob is uploaded in a single PUT, as containerd does it, which every registry accepts. One whose
//! digest is not known yet is streamed in a single PATCH, as Docker does it. Several PATCHes would not do: ECR drops the later ones.

use std::{
    fmt, io,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use reqwest::{
    Body, Method, Response,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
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

const OCTETS: &str = "application/octet-stream";

pub struct Pusher(Remote);

/// An upload that the registry has begun. Its address may hold a signature.
pub struct OpenUpload(Url);

impl OpenUpload {
    async fn after(response: Response) -> Result<Self, Error> {
        let response = accepted(response).await?;
        let target = header(response.headers(), LOCATION).and_then(|location| response.url().join(location).ok());
        target.map(Self).ok_or_else(|| Error::unusable("it gave no valid Location for the upload"))
    }

    fn ending_with(mut self, digest: &Digest) -> Url {
        self.0.query_pairs_mut().append_pair("digest", &digest.to_string());
        self.0
    }
}

/// The longest wait for the answer to a request that uploads or ends a blob of this size.
fn patience_for(size: u64) -> Duration {
    PATIENCE + Duration::from_secs(size / SLOWEST)
}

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

    async fn begin_upload(&self) -> Result<OpenUpload, Error> {
        let empty = HeaderMap::from_iter([(CONTENT_LENGTH, 0.into())]);
        OpenUpload::after(self.0.send(&Method::POST, self.0.url("blobs", "uploads/"), &empty).await?).await
    }

    pub async fn put_blob(&self, digest: &Digest, size: u64, body: &(dyn Fn() -> Body + Sync)) -> Result<(), Error> {
        self.put(self.begin_upload().await?.ending_with(digest), OCTETS, (size, patience_for(size)), body).await
    }

    /// Sends all of `pieces`. The registry keeps them only after [`Pusher::end_upload`].
    pub async fn stream_blob(&self, pieces: impl Stream<Item = Bytes>) -> Result<OpenUpload, Error> {
        let (OpenUpload(url), (feed, queued)) = (self.begin_upload().await?, mpsc::channel(2));
        let queued = Mutex::new(Some(queued));
        // A stream cannot be sent again after a challenge or a redirect. That attempt fails, and the caller may start anew.
        let body = || match queued.lock().take() {
            Some(mut queued) => Body::wrap_stream(stream::poll_fn(move |context| queued.poll_recv(context))),
            None => Body::wrap_stream(stream::iter([Err::<Bytes, _>(io::Error::other("the upload must start again"))])),
        };
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(OCTETS))]);
        let message = Message { method: &Method::PATCH, headers: &headers, body: Some(&body), patience: Duration::MAX };
        // The size is not known, so the time limit is on each piece, and then on the answer.
        let is_sent = &AtomicBool::new(false);
        let send = async move {
            let (mut pieces, mut size) = (pin!(pieces), 0);
            while let Some(piece) = pieces.next().await {
                size += piece.len() as u64;
                match timeout(PATIENCE, feed.send(Ok::<_, io::Error>(piece))).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_)) => return sleep(PATIENCE).await,
                    Err(_) => return,
                }
            }
            drop(feed);
            is_sent.store(true, Relaxed);
            sleep(patience_for(size)).await;
        };
        let upload = tokio::select! {
            answer = self.0.send_with(message, url) => OpenUpload::after(answer?).await?,
            () = send => return Err(Error::Unavailable("it has stopped taking an upload".into())),
        };
        is_sent.load(Relaxed).then_some(upload).ok_or(Error::Unavailable("it answered an upload before its end".into()))
    }

    pub async fn end_upload(&self, upload: OpenUpload, digest: &Digest, size: u64) -> Result<(), Error> {
        self.put(upload.ending_with(digest), OCTETS, (0, patience_for(size)), &|| Bytes::new().into()).await
    }

    pub async fn put_manifest(&self, reference: &Reference, manifest: &Manifest) -> Result<(), Error> {
        let (url, size) = (self.0.url("manifests", reference), manifest.bytes.len() as u64);
        self.put(url, &manifest.media_type, (size, PATIENCE), &|| manifest.bytes.clone().into()).await
    }

    async fn put(
        &self,
        url: Url,
        media_type: &str,
        (size, patience): (u64, Duration),
        body: &(dyn Fn() -> Body + Sync),
    ) -> Result<(), Error> {
        let media_type = HeaderValue::try_from(media_type).map_err(Error::unusable)?;
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type), (CONTENT_LENGTH, size.into())]);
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
