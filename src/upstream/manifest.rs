//! Fetches manifests from an upstream, and resolves tags to digests.

use reqwest::{
    Method,
    header::{ACCEPT, HeaderMap, HeaderValue},
};

use super::{
    Error, Remote,
    document::{Document, content_type, header},
};
use crate::oci::{Digest, Manifest, Reference, Tag, media_type};

/// The digest of such a manifest covers only a part of its bytes.
const SIGNED_SCHEMA_1: &str = "application/vnd.docker.distribution.manifest.v1+prettyjws";

impl Remote {
    /// Returns the digest that a tag points to, if a HEAD request reveals it. Docker Hub does not count a HEAD as a
    /// pull.
    pub async fn tag_digest(&self, tag: &Tag) -> Result<Option<Digest>, Error> {
        match self.ask_for_manifest(Method::HEAD, &Reference::Tag(tag.clone())).await {
            Ok(head) => Ok(header(&head.headers, "docker-content-digest").and_then(|digest| digest.parse().ok())),
            Err(Error::Rejected(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn has_manifest(&self, reference: &Reference) -> Result<(), Error> {
        match self.ask_for_manifest(Method::HEAD, reference).await {
            Ok(head) if media_type::MANIFESTS.contains(&content_type(&head.headers)) => Ok(()),
            // A sign-in page comes with status 200 too.
            Ok(_) | Err(Error::Rejected(_)) => self.manifest(reference).await.map(drop),
            Err(error) => Err(error),
        }
    }

    pub async fn manifest(&self, reference: &Reference) -> Result<Manifest, Error> {
        let Document { headers, body, .. } = self.ask_for_manifest(Method::GET, reference).await?;
        let digest = match reference {
            // Digest headers are often absent, and sometimes wrong.
            Reference::Tag(_) => Digest::of(&body),
            Reference::Digest(digest) if digest.matches(&body) => *digest,
            Reference::Digest(_) if content_type(&headers) == SIGNED_SCHEMA_1 => {
                return Err(Error::unusable(
                    "a signed schema 1 manifest cannot be served by its digest: push the image again",
                ));
            }
            Reference::Digest(_) => return Err(Error::unusable("the manifest does not match its digest")),
        };
        Manifest::new(digest, content_type(&headers), body).ok_or_else(|| Error::unusable("it is not a manifest"))
    }

    /// Accepts every manifest type, whatever the client accepts. A registry might otherwise convert the manifest.
    async fn ask_for_manifest(&self, method: Method, reference: &Reference) -> Result<Document, Error> {
        let accept = HeaderValue::try_from(media_type::MANIFESTS.join(", ") + ", */*").expect("media types are ASCII");
        self.document(method, self.url("manifests", reference), HeaderMap::from_iter([(ACCEPT, accept)])).await
    }
}
