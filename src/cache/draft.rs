//! Holds a gzip copy while it is first being made, when its digest and its size are not known yet.
//!
//! Its chunks are in files of the disk tier under random names. They count towards the limit, and are evicted like any
//! others, also after a crash. A chunk that is evicted is made again when it is read.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::{
    CHUNK, Chunk, Error, RepoBlob, Wanted, blocking,
    disk::{ChunkFile, Disk},
};
use crate::{
    oci::{Digest, RegistryName},
    soci::GzipCopy,
    store::{self, BlobId},
};

const CHUNKS_A_FILE: usize = 256;

pub struct Draft {
    disk: Arc<Disk>,
    upstream: RegistryName,
    files: Vec<Arc<ChunkFile>>,
    /// The checksums of the chunks so far, which become the copy's seal.
    checksums: Vec<[u8; blake3::OUT_LEN]>,
    last_chunk: Vec<u8>,
}

impl Draft {
    /// Appends a piece of the copy. It blocks.
    pub fn write(&mut self, mut piece: &[u8]) {
        while !piece.is_empty() {
            if self.last_chunk.len() == CHUNK as usize {
                self.write_chunk();
            }
            let (own, rest) = piece.split_at(piece.len().min(CHUNK as usize - self.last_chunk.len()));
            self.last_chunk.extend_from_slice(own);
            piece = rest;
        }
    }

    fn write_chunk(&mut self) {
        let (nth, index) = (self.checksums.len() / CHUNKS_A_FILE, self.checksums.len() % CHUNKS_A_FILE);
        if nth == self.files.len() {
            let (digest, size) = (Digest::of(store::nonce().as_bytes()), CHUNKS_A_FILE as u64 * CHUNK);
            self.files.push(self.disk.file(&BlobId { upstream: self.upstream.clone(), digest, size }));
        }
        let chunk = Chunk::new(mem::replace(&mut self.last_chunk, Vec::with_capacity(CHUNK as usize)).into());
        self.checksums.push(*chunk.checksum.as_bytes());
        self.disk.write(&self.files[nth], index, &chunk);
    }

    /// Moves the chunks to the copy's own file, and returns its seal.
    fn move_to(mut self, target: &ChunkFile) -> Bytes {
        let last = Chunk::new(mem::take(&mut self.last_chunk).into());
        for index in 0..self.checksums.len() {
            let (file, within) = (&self.files[index / CHUNKS_A_FILE], index % CHUNKS_A_FILE);
            let chunk = self.disk.read(file, within, Vec::with_capacity(CHUNK as usize), |_| true);
            self.disk.remove(file, within);
            chunk.inspect(|chunk| _ = self.disk.write(target, index, chunk));
        }
        self.disk.write(target, self.checksums.len(), &last);
        [self.checksums.as_flattened(), last.checksum.as_bytes()].concat().into()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.files.iter().for_each(|file| self.disk.remove_all(file));
    }
}

impl RepoBlob {
    /// Begins the gzip copy of this layer.
    pub fn draft(&self) -> Draft {
        let (disk, upstream) = (self.cache.disk.clone(), self.blob.id.upstream.clone());
        Draft { disk, upstream, files: Vec::new(), checksums: Vec::new(), last_chunk: Vec::new() }
    }

    /// Makes a finished draft this layer's copy, and shares that through the bucket.
    pub async fn keep_copy(&self, draft: Draft, made: GzipCopy) -> Result<(), Error> {
        self.demote_all().await;
        let copy = self.copy(made, Wanted::Size).await?;
        let target = copy.blob.file.clone();
        let seal = blocking(move || draft.move_to(&target)).await?;
        copy.blob.seal.adopt(&seal);
        self.cache.store.put_best_effort(&copy.blob.id.seal_key(), seal).await;
        // A replica that misses a part in the bucket makes the copy again, so a failure here costs only time.
        if copy.bucket().is_some() {
            let _ = copy.warm_alone().await;
        }
        self.record_copy(made).await;
        Ok(())
    }
}
