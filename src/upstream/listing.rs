//! Lists tags and referrers, collecting all their pages. An upstream's page links are never passed on to clients.

use reqwest::{
    Method,
    header::{HeaderMap, LINK},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use super::{
    Error, Remote,
    document::{Document, content_type},
};
use crate::{
    oci::{Digest, Referrer, ReferrerList, Tag, media_type},
    soci::{INDEX_V1, Offer},
};

/// Quay gives 100 tags a page, so this is 200,000 tags there.
const MAX_PAGES: usize = 2000;
const MAX_LIST: usize = 32 << 20;

#[derive(Deserialize)]
struct TagPage {
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct IndexPage {
    #[serde(flatten)]
    pub list: ReferrerList,
    /// Only an agent is made an offer.
    #[serde(rename = "soci-proxy.offer")]
    pub offer: Option<Offer>,
    /// Only a check is told why there is no index.
    #[serde(rename = "soci-proxy.obstacle")]
    pub obstacle: Option<String>,
    /// This is set while the index is being built.
    #[serde(skip)]
    pub next: Option<Url>,
}

impl Remote {
    pub(super) async fn any_tag(&self) -> Result<Tag, Error> {
        let mut url = self.url("tags", "list");
        url.set_query(Some("n=1"));
        // An empty list may be how a registry hides a repository.
        let page = serde_json::from_slice::<TagPage>(&self.page(url).await?.body)
            .map_err(|_| Error::unusable("a list is malformed"))?;
        page.tags.iter().flatten().find_map(|tag| tag.parse().ok()).ok_or(Error::NotFound)
    }

    /// Returns all of the repository's tags, sorted.
    pub async fn tags(&self) -> Result<Vec<String>, Error> {
        let first = self.page(self.url("tags", "list")).await?;
        let mut tags = self.gather(first, |page: TagPage| page.tags.unwrap_or_default()).await?;
        // Artifactory lists digests too.
        tags.retain(|tag| tag.parse::<Tag>().is_ok());
        tags.sort_unstable();
        tags.dedup();
        Ok(tags)
    }

    /// Returns the referrers of every artifact type, since ECR's filter is unreliable. Returns `None` if the upstream
    /// has no referrers API.
    pub async fn referrers(&self, subject: &Digest) -> Result<Option<Vec<Referrer>>, Error> {
        match self.page(self.url("referrers", subject)).await {
            Ok(first) if content_type(&first.headers) == media_type::OCI_INDEX => {
                self.gather(first, |page: ReferrerList| page.manifests).await.map(Some)
            }
            // Registries that lack the referrers API answer in any of these ways.
            Ok(_) | Err(Error::NotFound | Error::Rejected(_) | Error::Denied(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Asks a soci-proxy for a page of an image's SOCI indexes: for the first, or for the one that an earlier page named.
    pub async fn index_page(&self, image: &Digest, next: Option<Url>) -> Result<IndexPage, Error> {
        let mut first = self.url("referrers", image);
        first.query_pairs_mut().append_pair("artifactType", INDEX_V1);
        let page = self.page(next.filter(|next| self.is_home(next)).unwrap_or(first)).await?;
        let read = serde_json::from_slice(&page.body).map_err(|_| Error::unusable("a list is malformed"))?;
        Ok(IndexPage { next: next_page(&page), ..read })
    }

    async fn page(&self, url: Url) -> Result<Document, Error> {
        self.document(Method::GET, url, HeaderMap::new()).await
    }

    async fn gather<P: DeserializeOwned, T>(
        &self,
        mut page: Document,
        items: fn(P) -> Vec<T>,
    ) -> Result<Vec<T>, Error> {
        let (mut all, mut size) = (Vec::new(), 0);
        for _ in 0..MAX_PAGES {
            size += page.body.len();
            if size > MAX_LIST {
                break;
            }
            all.extend(items(serde_json::from_slice(&page.body).map_err(|_| Error::unusable("a list is malformed"))?));
            let Some(next) = next_page(&page) else { return Ok(all) };
            if next.origin() != page.url.origin() {
                return Err(Error::unusable("a list's next page is at another host"));
            }
            page = self.page(next).await.map_err(|error| match error {
                Error::NotFound => Error::unusable("a page of a list is missing"),
                error => error,
            })?;
        }
        Err(Error::unusable(format!("a list is over {MAX_PAGES} pages or {} MiB", MAX_LIST >> 20)))
    }
}

fn next_page(page: &Document) -> Option<Url> {
    let links = page.headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links = links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    page.url.join(target).ok()
}
