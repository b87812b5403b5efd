//! The protobuf messages that we use from containerd's API and from CRI, with only the fields that we need. Neither API
//! ever changes a field's number, and declaring the messages here means that the build does not need `protoc`.

use std::collections::BTreeMap;

use prost::Message;

pub type Labels = BTreeMap<String, String>;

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

#[derive(Clone, PartialEq, Message)]
pub struct Time {
    #[prost(int64, tag = 1)]
    pub seconds: i64,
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
    #[prost(btree_map = "string, string", tag = 6)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct Snapshots {
    #[prost(message, repeated, tag = 1)]
    pub snapshots: Vec<Snapshot>,
}

/// The request of `Prepare`, `View`, `Remove` and `List`.
#[derive(Clone, PartialEq, Message)]
pub struct SnapshotRequest {
    #[prost(string, tag = 1)]
    pub snapshotter: String,
    #[prost(string, tag = 2)]
    pub key: String,
    #[prost(string, tag = 3)]
    pub parent: String,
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
pub struct Mount {
    #[prost(string, tag = 2)]
    pub source: String,
    #[prost(string, repeated, tag = 4)]
    pub options: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mounts {
    #[prost(message, repeated, tag = 1)]
    pub mounts: Vec<Mount>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Target {
    #[prost(string, tag = 2)]
    pub digest: String,
}

/// One name of an image.
#[derive(Clone, PartialEq, Message)]
pub struct ImageRecord {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub labels: Labels,
    #[prost(message, optional, tag = 3)]
    pub target: Option<Target>,
    #[prost(message, optional, tag = 8)]
    pub updated_at: Option<Time>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageRecords {
    #[prost(message, repeated, tag = 1)]
    pub records: Vec<ImageRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Blob {
    #[prost(string, tag = 1)]
    pub digest: String,
    #[prost(btree_map = "string, string", tag = 5)]
    pub labels: Labels,
}

#[derive(Clone, PartialEq, Message)]
pub struct Blobs {
    #[prost(message, repeated, tag = 1)]
    pub blobs: Vec<Blob>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateBlob {
    #[prost(message, optional, tag = 1)]
    pub blob: Option<Blob>,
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

/// Registry credentials for a pull. `Debug` is not derived, because it would print the secret.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Login {
    #[prost(string, tag = 1)]
    pub username: String,
    #[prost(string, tag = 2)]
    pub password: String,
    #[prost(string, tag = 5)]
    pub identity_token: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct PullImage {
    #[prost(message, optional, tag = 1)]
    pub image: Option<Name>,
    #[prost(message, optional, tag = 2)]
    pub login: Option<Login>,
}
