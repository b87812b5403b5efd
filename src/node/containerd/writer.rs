//! Writes a blob into containerd's content store, which keeps what it has been given until the write goes on.

use bytes::Bytes;
use futures_util::stream;
use tokio::{sync::mpsc, time::timeout};
use tonic::{Code, Status, Streaming};

use super::{
    PATIENCE, Runtime, failed,
    messages::{Name, WriteBlob, Written},
    path_of,
};
use crate::{node::Error, oci::Descriptor};

const METHOD: &str = "content.v1.Content/Write";
const PIECE: usize = 1 << 20;

pub struct ContentWriter {
    requests: mpsc::UnboundedSender<WriteBlob>,
    answers: Streaming<Written>,
    /// How many bytes containerd has.
    pub offset: u64,
}

impl Runtime {
    /// Begins the write of this name, or goes on with it. Returns `None` if containerd has the blob.
    pub async fn write_blob(&self, name: &str, blob: &Descriptor) -> Result<Option<ContentWriter>, Error> {
        let (requests, mut queue) = mpsc::unbounded_channel();
        let (name, digest) = (name.into(), blob.digest.to_string());
        let _ = requests.send(WriteBlob { name, size: blob.size, digest, ..WriteBlob::default() });
        let begun = async {
            let answers = self.open(&path_of(METHOD), stream::poll_fn(move |task| queue.poll_recv(task))).await?;
            let mut writer = ContentWriter { requests, answers, offset: 0 };
            writer.hear().await.map(|()| writer)
        };
        match begun.await {
            Err(status) if status.code() == Code::AlreadyExists => Ok(None),
            begun => begun.map(Some).map_err(|status| failed(METHOD, &status)),
        }
    }

    /// Deletes what a write has stored so far.
    pub async fn abort_write(&self, name: &str) -> Result<(), Error> {
        self.change("content.v1.Content/Abort", Name { name: name.into() }).await
    }
}

impl ContentWriter {
    async fn hear(&mut self) -> Result<(), Status> {
        let answer = timeout(PATIENCE, self.answers.message()).await.unwrap_or(Ok(None))?;
        self.offset = answer.ok_or_else(|| Status::unavailable("it has not answered"))?.offset;
        Ok(())
    }

    pub async fn write(&mut self, bytes: Bytes) -> Result<(), Error> {
        let end = self.offset + bytes.len() as u64;
        for (piece, offset) in bytes.chunks(PIECE).zip((self.offset..).step_by(PIECE)) {
            let _ = self.requests.send(WriteBlob {
                action: 1,
                offset,
                data: bytes.slice_ref(piece),
                ..WriteBlob::default()
            });
        }
        while self.offset < end {
            self.hear().await.map_err(|status| failed(METHOD, &status))?;
        }
        Ok(())
    }

    /// Has containerd check the blob's digest. The error has the code `FailedPrecondition` if that does not match.
    pub async fn commit(mut self) -> Result<(), Error> {
        let _ = self.requests.send(WriteBlob { action: 2, offset: self.offset, ..WriteBlob::default() });
        match self.hear().await {
            Err(status) if status.code() != Code::AlreadyExists => Err(failed(METHOD, &status)),
            _ => Ok(()),
        }
    }
}
