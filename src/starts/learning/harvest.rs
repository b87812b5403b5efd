//! Guesses, before a new layer is indexed, which of its bytes its first pack will need. The pass then keeps those, and they
//! need not be inflated again. A wrong guess costs only that time.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;

use super::{
    Error, Learning,
    files::{parts_in, path_of, tail},
    ranges::{Ranges, total},
};
use crate::{
    oci::Descriptor,
    soci::{FileParts, PageRun, tar::Entry},
    upstream::Remote,
    ztoc::Extract,
};

/// A smaller layer is inflated again in a few milliseconds.
const SMALLEST: u64 = 4 << 20;

impl Learning {
    /// Hold the result until the layers have been indexed, and have borrowed their profiles.
    pub async fn prepare_harvests(&self, remote: &Remote, layers: &[Descriptor]) -> Vec<Arc<Extract>> {
        let is_worthwhile = |layer: &&Descriptor| layer.size >= SMALLEST && self.budget(remote.id()) > 0;
        let prepared = layers.iter().filter(is_worthwhile).map(|layer| Box::pin(self.prepare_harvest(remote, layer)));
        join_all(prepared).await.into_iter().flatten().flatten().collect()
    }

    async fn prepare_harvest(&self, remote: &Remote, layer: &Descriptor) -> Result<Option<Arc<Extract>>, Error> {
        let likely = self.likely_lenders(remote, layer.size).await?;
        if likely.is_empty() || self.uniform(remote.id(), layer.digest).await.is_some() {
            return Ok(None);
        }
        let mut by_tail = HashMap::<String, Vec<FileParts>>::new();
        for (repository, lender) in likely {
            let read =
                Vec::from_iter(self.profile(&repository, lender).await?.reads.packed().iter().map(PageRun::bytes));
            if !read.is_empty() {
                for file in self.files(&repository, lender).await?.parts_of(&read) {
                    by_tail.entry(tail(&file.path).into()).or_default().push(file);
                }
            }
        }
        let (is_empty, mut room) = (by_tail.is_empty(), self.room_for_pack());
        let choose = move |entry: &Entry| {
            let (path, data) = (path_of(entry).unwrap_or_default(), entry.offset..entry.offset + entry.size);
            let parts = by_tail.get(tail(&path)).into_iter().flatten().flat_map(|file| parts_in(file, &path, &data));
            let parts = Ranges::from_iter(parts.filter(|part| !part.is_empty()));
            let Some(left) = room.checked_sub(total(parts.iter())) else { return Vec::new() };
            room = left;
            parts.into_iter().collect()
        };
        Ok(if is_empty { None } else { self.indexer.harvest(remote.registry(), layer.digest, Box::new(choose)) })
    }
}
