//! A client of containerd's gRPC API.

pub mod carry;
pub mod inventory;
pub mod messages;
pub mod snapshots;
pub mod writer;

use std::{sync::LazyLock, time::Duration};

use axum::http::uri::PathAndQuery;
use futures_util::{Stream, stream};
use prost::Message;
use tokio::time::timeout;
use tonic::{
    Code, Request, Status, Streaming,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use self::{inventory::DIFF_ID_LABEL, messages::*};
use super::{
    Doing, Error,
    host::{configs::HostConfig, layout::CriTables},
};
use crate::{
    base::{clock::Timestamp, lru::Lru, tasks::unblock},
    store::nonce,
};

/// The containerd namespace that holds the kubelet's images and containers.
pub const KUBERNETES: &str = "k8s.io";

/// The timeout of a call. The slowest call waits for the garbage collector, which may delete tens of gigabytes.
const PATIENCE: Duration = Duration::from_secs(300);
/// This is enough to unpack a layer of 100 GB on a slow disk.
const APPLY_PATIENCE: Duration = Duration::from_secs(4 * 3600);
/// A lease expires after this long, in case its process was killed before it could delete the lease.
const LEASE_LASTS: Duration = Duration::from_secs(24 * 3600);
/// The largest gRPC message, which is the same as containerd's own limit.
const MAX_MESSAGE: usize = 16 << 20;

#[derive(Clone)]
pub struct Runtime {
    grpc: Grpc<Channel>,
    namespace: String,
    lease: Option<String>,
}

/// Whether CRI syncs the files of its own pulls. The layers of a pull share one reading of containerd's config.
async fn syncs_pulls() -> bool {
    static KNOWN: LazyLock<Lru<(), bool>> = LazyLock::new(|| Lru::new(1).time_to_live(Duration::from_secs(10)));
    if let Some(syncs) = KNOWN.get(&()) {
        return syncs;
    }
    let read = || HostConfig::of_this_containerd()?.flag(&CriTables::of(3).cri, "image_pull_with_sync_fs");
    let syncs = unblock(read).await == Some(true);
    KNOWN.get_with((), || syncs)
}

impl Runtime {
    /// Connects to `socket`. The client's calls use the kubelet's namespace.
    pub async fn connect(socket: &str) -> Result<Self, Error> {
        let channel = async { Endpoint::from_shared(format!("unix://{socket}"))?.connect().await };
        let channel = channel.await.doing(format_args!("nothing answers on {socket}"))?;
        let grpc = Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE);
        Ok(Self { grpc, namespace: KUBERNETES.into(), lease: None })
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// A client for each of containerd's namespaces.
    pub async fn in_each_namespace(&self) -> Result<Vec<Self>, Error> {
        let listed: Vec<Names> = self.call("namespaces.v1.Namespaces/List", ()).await?;
        let names = listed.into_iter().flat_map(|listed| listed.names);
        Ok(names.map(|Name { name }| Self { namespace: name, ..self.clone() }).collect())
    }

    pub async fn images(&self) -> Result<Vec<ImageRecord>, Error> {
        let listed: Vec<ImageRecords> = self.call("images.v1.Images/List", ()).await?;
        Ok(listed.into_iter().flat_map(|listed| listed.records).collect())
    }

    pub async fn delete_image(&self, name: &str) -> Result<(), Error> {
        self.change("images.v1.Images/Delete", Name { name: name.into() }).await
    }

    pub async fn blobs(&self) -> Result<Vec<ContentInfo>, Error> {
        let listed: Vec<ContentInfos> = self.call("content.v1.Content/List", ()).await?;
        Ok(listed.into_iter().flat_map(|listed| listed.blobs).collect())
    }

    /// Returns `None` unless containerd has all of the blob.
    pub async fn blob_size(&self, digest: &str) -> Result<Option<u64>, Error> {
        let request = ContentInfo { digest: digest.into(), ..ContentInfo::default() };
        match self.call::<ContentInfos>("content.v1.Content/Info", request).await {
            Err(Error::Call { code: Code::NotFound, .. }) => Ok(None),
            found => Ok(found?.iter().flat_map(|found| &found.blobs).map(|blob| blob.size).next()),
        }
    }

    pub async fn label_blob(&self, digest: &str, labels: Labels) -> Result<(), Error> {
        let mask = Some(FieldMask { paths: labels.keys().map(|label| format!("labels.{label}")).collect() });
        let blob = Some(ContentInfo { digest: digest.into(), size: 0, labels });
        self.change("content.v1.Content/Update", UpdateBlob { blob, mask }).await
    }

    /// Unpacks a stored layer into a snapshot's folder, and returns its diff ID. The blob gets that as a label, and `labels` too.
    pub async fn apply(&self, blob: BlobName, mount: SnapshotMount, mut labels: Labels) -> Result<String, Error> {
        let (method, digest) = ("diff.v1.Diff/Apply", blob.digest.clone());
        let request = ApplyLayer { blob, mounts: vec![mount], sync_fs: syncs_pulls().await };
        let answers = self.send::<_, ApplyLayer>(&path_of(method), request, APPLY_PATIENCE).await;
        let diff_id = answers.map_err(|status| failed(method, &status))?.pop().unwrap_or_default().blob.digest;
        labels.insert(DIFF_ID_LABEL.into(), diff_id.clone());
        self.label_blob(&digest, labels).await.map(|()| diff_id)
    }

    pub async fn containers(&self) -> Result<Vec<Container>, Error> {
        self.containers_with([]).await
    }

    /// The containers that match any of these filters.
    pub async fn containers_with(&self, filters: impl IntoIterator<Item = String>) -> Result<Vec<Container>, Error> {
        let request = ListContainers { filters: filters.into_iter().collect() };
        let listed: Vec<OneContainer> = self.call("containers.v1.Containers/ListStream", request).await?;
        Ok(listed.into_iter().filter_map(|listed| listed.container).collect())
    }

    /// Clears the container's reference to its snapshot. The container, running or not, is otherwise unchanged.
    pub async fn detach_snapshot(&self, container: &str) -> Result<(), Error> {
        let container = Some(Container { id: container.into(), ..Container::default() });
        let mask = Some(FieldMask { paths: vec!["snapshotkey".into()] });
        self.change("containers.v1.Containers/Update", OneContainer { container, mask }).await
    }

    /// `None` if containerd has no such snapshotter.
    pub async fn snapshots(&self, snapshotter: &str) -> Result<Option<Vec<Snapshot>>, Error> {
        let method = "snapshots.v1.Snapshots/List";
        match self.send::<_, SnapshotList>(&path_of(method), request(snapshotter, "", ""), PATIENCE).await {
            Ok(listed) => Ok(Some(listed.into_iter().flat_map(|listed| listed.snapshots).collect())),
            Err(status) if status.code() == Code::InvalidArgument => Ok(None),
            // A snapshotter that has never had a snapshot answers "not found".
            Err(status) if status.code() == Code::NotFound => Ok(Some(Vec::new())),
            Err(status) => Err(failed(method, &status)),
        }
    }

    /// Makes a writable snapshot on top of `parent`.
    pub async fn prepare(&self, snapshotter: &str, key: &str, parent: &str) -> Result<SnapshotMount, Error> {
        self.mount("snapshots.v1.Snapshots/Prepare", request(snapshotter, key, parent)).await
    }

    /// Makes a read-only snapshot of `parent`.
    pub async fn view(&self, snapshotter: &str, key: &str, parent: &str) -> Result<SnapshotMount, Error> {
        self.mount("snapshots.v1.Snapshots/View", request(snapshotter, key, parent)).await
    }

    async fn mount(&self, method: &str, request: SnapshotRequest) -> Result<SnapshotMount, Error> {
        let answers: Vec<SnapshotMounts> = self.call(method, request).await?;
        answers
            .into_iter()
            .flat_map(|answer| answer.mounts)
            .next()
            .ok_or_else(|| format!("{method} gave no mount").into())
    }

    pub async fn commit(&self, snapshotter: &str, key: &str, name: &str, labels: Labels) -> Result<(), Error> {
        let request = CommitSnapshot { snapshotter: snapshotter.into(), name: name.into(), key: key.into(), labels };
        self.change("snapshots.v1.Snapshots/Commit", request).await
    }

    /// Returns false if containerd refuses because it believes that the snapshot has a child.
    pub async fn remove_snapshot(&self, snapshotter: &str, key: &str) -> Result<bool, Error> {
        let method = "snapshots.v1.Snapshots/Remove";
        match self.send::<_, ()>(&path_of(method), request(snapshotter, key, ""), PATIENCE).await {
            Err(status) if status.code() == Code::FailedPrecondition => Ok(false),
            Err(status) if status.code() != Code::NotFound => Err(failed(method, &status)),
            _ => Ok(true),
        }
    }

    /// Returns a client whose lease protects what it creates from the garbage collector. The lease may exist already.
    pub async fn with_lease(&self, id: &str) -> Result<Self, Error> {
        let labels = [("containerd.io/gc.expire".into(), Timestamp::now().after(LEASE_LASTS).to_string())].into();
        self.change("leases.v1.Leases/Create", CreateLease { id: id.into(), labels }).await?;
        Ok(Self { lease: Some(id.into()), ..self.clone() })
    }

    pub async fn end_lease(&self, id: &str, sync: bool) -> Result<(), Error> {
        self.change("leases.v1.Leases/Delete", DeleteLease { id: id.into(), sync }).await
    }

    /// Runs `work` under a lease of its own. Then deletes the lease and waits for one collection.
    pub async fn leased<T>(&self, work: impl AsyncFnOnce(&Self) -> Result<T, Error>) -> Result<T, Error> {
        let id = format!("soci-proxy-{}", nonce());
        let outcome = work(&self.with_lease(&id).await?).await;
        self.end_lease(&id, true).await.and(outcome)
    }

    /// Runs the garbage collector. Only then does containerd delete the files of removed images and snapshots.
    pub async fn collect_garbage(&self) -> Result<(), Error> {
        self.leased(async |_| Ok(())).await
    }

    /// Whether containerd answers CRI calls. It starts even if its CRI plugin has failed, but the kubelet then cannot.
    pub async fn serves_cri(socket: &str) -> bool {
        let Ok(runtime) = Self::connect(socket).await else { return false };
        runtime.send::<_, ()>("/runtime.v1.RuntimeService/Version", (), Duration::from_secs(5)).await.is_ok()
    }

    /// Makes a call that changes something. "Not found" and "already exists" count as success, because another client
    /// may have made the same change first.
    async fn change(&self, method: &str, request: impl Message + 'static) -> Result<(), Error> {
        match self.send::<_, ()>(&path_of(method), request, PATIENCE).await {
            Err(status) if !matches!(status.code(), Code::NotFound | Code::AlreadyExists) => {
                Err(failed(method, &status))
            }
            _ => Ok(()),
        }
    }

    async fn call<A: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> Result<Vec<A>, Error> {
        self.send(&path_of(method), request, PATIENCE).await.map_err(|status| failed(method, &status))
    }

    /// Makes any call as a streaming call, since on the wire a single response is a stream of one message.
    async fn send<Q, A>(&self, path: &str, message: Q, patience: Duration) -> Result<Vec<A>, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let exchange = async {
            let mut stream = self.open::<Q, A>(path, stream::iter([message])).await?;
            let mut answers = Vec::new();
            while let Some(answer) = stream.message().await? {
                answers.push(answer);
            }
            Ok(answers)
        };
        timeout(patience, exchange).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("it has not answered")))
    }

    async fn open<Q, A>(
        &self,
        path: &str,
        messages: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (mut grpc, mut request) = (self.grpc.clone(), Request::new(messages));
        for (name, value) in
            [("containerd-namespace", Some(&self.namespace)), ("containerd-lease", self.lease.as_ref())]
        {
            if let Some(value) = value.and_then(|value| value.parse().ok()) {
                request.metadata_mut().insert(name, value);
            }
        }
        grpc.ready().await.map_err(|cause| Status::unavailable(cause.to_string()))?;
        let path = PathAndQuery::try_from(path).expect("a method's name is a valid path");
        Ok(grpc.streaming(request, path, ProstCodec::<Q, A>::default()).await?.into_inner())
    }
}

fn path_of(method: &str) -> String {
    format!("/containerd.services.{method}")
}

fn request(snapshotter: &str, key: &str, parent: &str) -> SnapshotRequest {
    SnapshotRequest { snapshotter: snapshotter.into(), key: key.into(), parent: parent.into(), labels: Labels::new() }
}

fn failed(method: &str, status: &Status) -> Error {
    Error::Call { code: status.code(), message: format!("containerd's call {method} failed: {:?}", status.message()) }
}
