//! Answers a snapshotter's request for a blob.

use std::{
    ops::{ControlFlow::*, Range},
    time::Duration,
};

use axum::{
    http::{
        StatusCode,
        header::{ACCEPT_ENCODING, CACHE_CONTROL, CONTENT_ENCODING, LOCATION, RANGE, VARY},
    },
    response::{IntoResponse, Response},
};
use tokio::time::timeout;

use super::{
    Stock, copy,
    url::{self, Errand},
};
use crate::{
    api::{
        pull::{CONTENT_DIGEST, blob::BlobRead, label},
        refusal::Refusal,
        text,
    },
    cache::RepoBlob,
    starts::{Mount, Purpose},
};

/// The snapshotter waits 3 s for an answer. If a zTOC's gzip form takes longer than this to make, it is sent as it is.
const GZIP_PATIENCE: Duration = Duration::from_secs(1);

impl Stock {
    pub async fn blob(&self, read: &BlobRead<'_>) -> Result<Response, Refusal> {
        let (errand, copy_size) = url::parse(read)?;
        let blob = match copy_size {
            None => read.find(read.ranges.start()).await?,
            Some(size) => match Box::pin(self.find_copy(read, size)).await? {
                Continue(copy) => copy,
                Break(response) => return Ok(response),
            },
        };
        if blob.is_generated()
            && let Some(response) = Box::pin(gzipped(read, &blob)).await
        {
            return Ok(response);
        }
        let extent = read.extent_of(&blob)?;
        let Some(range) = extent.only().filter(|range| !range.is_empty()) else {
            return read.send(blob, extent, None).await;
        };
        let (tally, answered) = match errand {
            _ if blob.is_generated() => (read.note(&blob, range, Purpose::Index), None),
            Errand::NewMount => (
                read.note(&blob, range, unlabelled(read, &blob, range)),
                Some(Box::pin(self.begin_mount(read, &blob)).await?),
            ),
            Errand::Fetch => {
                (read.note(&blob, range, unlabelled(read, &blob, range)), read.redirect(&blob, range, false).await)
            }
            Errand::MountRead { label, may_redirect } => {
                let mount = label::mount_of(&read.api.access, read.pull.pass.remote.id(), &label, blob.layer());
                let judged = self.background.judge(&label, mount, &blob, range);
                let tally = read.note(&blob, range, Purpose::LazyRead { mount, is_background: judged.step.is_some() });
                let is_first = *range == Mount::FIRST_RANGE;
                if is_first && copy_size.is_some() {
                    return Ok(copy::beginning(blob.size()));
                }
                match read.redirect(&blob, range, is_first).await {
                    None if may_redirect => (tally, self.background.redirect(read, &label, &blob, judged).await),
                    redirect => (tally, redirect),
                }
            }
        };
        match answered {
            Some(response) => Ok(response),
            None => read.send(blob, extent, tally).await,
        }
    }

    /// Redirects the request with which a mount begins, to a signed URL or to a mount URL.
    async fn begin_mount(&self, read: &BlobRead<'_>, blob: &RepoBlob) -> Result<Response, Refusal> {
        let (access, failed) = (&read.api.access, |error| read.failed(&error));
        // No other server can be trusted to keep a gzip copy, so its mount always comes through us.
        if read.api.redirects.are_wanted(read.pull.pass.remote.id(), blob)
            && blob.copy_of().is_none()
            && !blob.is_zstd().await.map_err(failed)?
            && let Some(response) = read.redirect(blob, &Mount::FIRST_RANGE, true).await
        {
            return Ok(response);
        }
        let is_direct = self.background.has_been_refused(read, blob);
        let location = url::of_new_mount(access, read.pull, blob, is_direct).await.map_err(failed)?;
        let headers = [(LOCATION, text(location)), (CACHE_CONTROL, text("no-store"))];
        Ok((StatusCode::TEMPORARY_REDIRECT, headers).into_response())
    }
}

/// Sends a zTOC with gzip, which the snapshotter undoes before it checks the digest. A range is never encoded.
async fn gzipped(read: &BlobRead<'_>, ztoc: &RepoBlob) -> Option<Response> {
    let headers = &read.pull.request.headers;
    headers
        .get(ACCEPT_ENCODING)
        .filter(|accepted| *accepted == "gzip" && !headers.contains_key(RANGE) && !read.is_head())?;
    let form = timeout(GZIP_PATIENCE, ztoc.gzipped()).await.ok()??;
    let (tally, extent) = (read.note(&form, &(0..form.size()), Purpose::Index), read.extent_of(&form).ok()?);
    let mut response = read.send(form, extent, tally).await.ok()?;
    let said = [(CONTENT_ENCODING, text("gzip")), (VARY, text(ACCEPT_ENCODING)), (CONTENT_DIGEST, text(ztoc.digest()))];
    said.into_iter().for_each(|(name, value)| drop(response.headers_mut().insert(name, value)));
    Some(response)
}

/// A request for a layer that names no mount is a lazy read too, unless it looks like a download.
fn unlabelled(read: &BlobRead<'_>, blob: &RepoBlob, range: &Range<u64>) -> Purpose {
    Purpose::if_download(read.pull.client, blob, range)
        .unwrap_or(Purpose::LazyRead { mount: None, is_background: false })
}
