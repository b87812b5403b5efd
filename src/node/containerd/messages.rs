//! The protobuf messages that we use from containerd's API, with only the fields that we need. That API
//! never changes a field's number, and declaring the messages here means that the build does not need `protoc`.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use bytes::Bytes;
use prost::Message;

pub type Labels = BTreeMap<String, String>;

/// These are the kinds of a snapshot.
pub const VIEW: i32 = 1;
pub const ACTIVE: i32 = 2;
pub const COMMITTED: i32 = 3;

/// Many requests and answers hold just one name, as their first field.
#[derive(Clone, PartialEq, Message)]
pub struct Name {
    #[prost(string, tag = 1)]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Names {
    #[prost(message, repeated, tag = 1)]
    pub names: Vec<Name>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Time {
    #[prost(int64, tag = 1)]
    pub seconds: i64,
    #[prost(int32, tag = 2)]
    pub nanos: i32,
}

impl Time {
    pub fn now() -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: now.as_secs() as i64, nanos: now.subsec_nanos() as i32 }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct FieldMask {
    #[prost(string, repeated, tag = 1)]
    pub paths: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub parent: String,
    #[prost(int32, tag = 3)]
    pub kind: i32,
    #[prost(message, optional, tag = 4)]
    pub created_at: Option<Time>,
    #[prost(message, optional, tag = 5)]
    pub updated_at: Option<Time>,
    #[prost(btree_map = "string, string", tag = 6)]
    pub labels: Labels,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct SnapshotUsage {
    #[prost(uint64, tag = 1)]
    pub size: u64,
    #[prost(uint64, tag = 2)]
    pub inodes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListSnapshots {
    #[prost(string, repeated, tag = 2)]
    pub filters: Vec<String>,
}

/// An item of the response of `List`. With one snapshot, it is also the response of `Stat` and `Update`.
#[derive(Clone, PartialEq, Message)]
pub struct SnapshotList {
    #[prost(message, repeated, tag = 1)]
    pub snapshots: Vec<Snapshot>,
}

/// The request of most calls to a snapshotter.
#[derive(Clone, PartialEq, Message)]
pub struct SnapshotRequest {
    #[prost(string, tag = 1)]
    pub snapshotter: String,
    #[prost(string, tag = 2)]
    pub key: String,
    #[prost(string, tag = 3)]
    pub parent: String,
    #[prost(btree_map = "string, string", tag = 4)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct CommitSnapshot {
    #[prost(string, tag = 1)]
    pub snapshotter: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub key: String,
    #[prost(btree_map = "string, string", tag = 4)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateSnapshot {
    #[prost(message, optional, tag = 2)]
    pub snapshot: Option<Snapshot>,
    #[prost(message, optional, tag = 3)]
    pub mask: Option<FieldMask>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotMount {
    #[prost(string, tag = 1)]
    pub kind: String,
    #[prost(string, tag = 2)]
    pub source: String,
    #[prost(string, repeated, tag = 4)]
    pub options: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotMounts {
    #[prost(message, repeated, tag = 1)]
    pub mounts: Vec<SnapshotMount>,
}

#[derive(Clone, PartialEq, Message)]
pub struct BlobName {
    #[prost(string, tag = 1)]
    pub media_type: String,
    #[prost(string, tag = 2)]
    pub digest: String,
    #[prost(uint64, tag = 3)]
    pub size: u64,
}

/// The request of `Apply`. In the response, `blob` names the uncompressed archive.
#[derive(Clone, PartialEq, Message)]
pub struct ApplyLayer {
    #[prost(message, required, tag = 1)]
    pub blob: BlobName,
    #[prost(message, repeated, tag = 2)]
    pub mounts: Vec<SnapshotMount>,
    #[prost(bool, tag = 4)]
    pub sync_fs: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteBlob {
    /// 0 asks for the offset, 1 writes, and 2 commits.
    #[prost(int32, tag = 1)]
    pub action: i32,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(uint64, tag = 3)]
    pub size: u64,
    #[prost(string, tag = 4)]
    pub digest: String,
    #[prost(uint64, tag = 5)]
    pub offset: u64,
    #[prost(bytes = "bytes", tag = 6)]
    pub data: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Written {
    #[prost(uint64, tag = 4)]
    pub offset: u64,
}

/// One name of an image.
#[derive(Clone, PartialEq, Message)]
pub struct ImageRecord {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub labels: Labels,
    #[prost(message, optional, tag = 3)]
    pub target: Option<BlobName>,
    #[prost(message, optional, tag = 8)]
    pub updated_at: Option<Time>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageRecords {
    #[prost(message, repeated, tag = 1)]
    pub records: Vec<ImageRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContentInfo {
    #[prost(string, tag = 1)]
    pub digest: String,
    #[prost(uint64, tag = 2)]
    pub size: u64,
    #[prost(btree_map = "string, string", tag = 5)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContentInfos {
    #[prost(message, repeated, tag = 1)]
    pub blobs: Vec<ContentInfo>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateBlob {
    #[prost(message, optional, tag = 1)]
    pub blob: Option<ContentInfo>,
    #[prost(message, optional, tag = 2)]
    pub mask: Option<FieldMask>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub labels: Labels,
    #[prost(string, tag = 3)]
    pub image: String,
    #[prost(string, tag = 6)]
    pub snapshotter: String,
    #[prost(string, tag = 7)]
    pub snapshot: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListContainers {
    #[prost(string, repeated, tag = 1)]
    pub filters: Vec<String>,
}

/// An item of the `ListStream` response. With a mask, it is also the request of `Update`.
#[derive(Clone, PartialEq, Message)]
pub struct OneContainer {
    #[prost(message, optional, tag = 1)]
    pub container: Option<Container>,
    #[prost(message, optional, tag = 2)]
    pub mask: Option<FieldMask>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CreateLease {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeleteLease {
    #[prost(string, tag = 1)]
    pub id: String,
    /// If true, containerd responds only after the garbage collector has run.
    #[prost(bool, tag = 2)]
    pub sync: bool,
}
