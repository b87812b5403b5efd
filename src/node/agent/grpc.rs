//! Serves containerd's snapshot API on the agent's socket, with the agent's own two routes beside it.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::{FutureExt, future::BoxFuture, stream};
use prost::Message;
use tonic::{Code, Status, server::Grpc};
use tonic_prost::ProstCodec;

use super::{
    snapshotter::Snapshotter,
    status::{AgentStatus, FINISH_PATH, STATUS_PATH},
};
use crate::{
    base::tasks::unblock,
    node::{
        Error,
        containerd::messages::{
            CommitSnapshot, ListSnapshots, Snapshot, SnapshotList, SnapshotMounts, SnapshotRequest, UpdateSnapshot,
            VIEW,
        },
    },
};

pub fn router(snapshotter: Arc<Snapshotter>) -> Router {
    let finish = async |State(this): State<Arc<Snapshotter>>| {
        this.hurry();
        status(State(this)).await
    };
    Router::new()
        .route("/containerd.services.snapshots.v1.Snapshots/{method}", post(call))
        .route(STATUS_PATH, get(status))
        .route(FINISH_PATH, post(finish))
        .with_state(snapshotter)
}

async fn status(State(this): State<Arc<Snapshotter>>) -> Json<AgentStatus> {
    Json(unblock(move || this.status()).await)
}

async fn call(State(this): State<Arc<Snapshotter>>, Path(method): Path<String>, request: Request) -> Response {
    let mounted = |mount| vec![SnapshotMounts { mounts: vec![mount] }];
    let one = |snapshot| vec![SnapshotList { snapshots: vec![snapshot] }];
    let answer = match &*method {
        "Prepare" => answer(request, move |asked| this.prepare(asked).map(move |made| made.map(mounted))),
        "View" => blocking(request, move |asked| this.create(asked, VIEW).map(mounted)),
        "Mounts" => {
            blocking(request, move |asked: SnapshotRequest| this.mount_of(&this.records.get(&asked.key)?).map(mounted))
        }
        "Commit" => blocking(request, move |asked: CommitSnapshot| this.commit(asked).map(|()| vec![()])),
        "Remove" => blocking(request, move |asked: SnapshotRequest| this.remove(&asked.key).map(|()| vec![()])),
        "Stat" => {
            blocking(request, move |asked: SnapshotRequest| this.records.get(&asked.key).map(|own| one(own.info)))
        }
        "Update" => blocking(request, move |asked| update(&this, asked).map(one)),
        "List" => blocking(request, move |asked| list(&this, &asked)),
        "Usage" => blocking(request, move |asked: SnapshotRequest| this.usage(&asked.key).map(|usage| vec![usage])),
        "Cleanup" => answer(request, |_: SnapshotRequest| this.clean_up().map(|()| Ok(vec![()]))),
        _ => return Status::unimplemented(method).into_http(),
    };
    answer.await
}

fn blocking<Q, A>(
    request: Request,
    work: impl FnOnce(Q) -> Result<Vec<A>, Error> + Send + 'static,
) -> BoxFuture<'static, Response>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
{
    answer(request, |asked| unblock(|| work(asked)))
}

/// Answers any call with a stream, since on the wire a single response is a stream of one message.
fn answer<Q, A, F>(request: Request, work: impl FnOnce(Q) -> F + Send + 'static) -> BoxFuture<'static, Response>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<Vec<A>, Error>> + Send + 'static,
{
    let mut work = Some(work);
    let service = tower::service_fn(move |asked: tonic::Request<Q>| {
        let answers = work.take().expect("a call has one request")(asked.into_inner());
        answers.map(|answers| match answers {
            Ok(answers) => Ok(tonic::Response::new(stream::iter(answers.into_iter().map(Ok)))),
            Err(Error::Call { code, message }) => Err(Status::new(code, message)),
            Err(error) => Err(Status::new(
                if error.is_disk_full() { Code::ResourceExhausted } else { Code::Unknown },
                error.to_string(),
            )),
        })
    });
    async move { Grpc::new(ProstCodec::<A, Q>::default()).server_streaming(service, request).await.into_response() }
        .boxed()
}

fn invalid(message: String) -> Error {
    Error::Call { code: Code::InvalidArgument, message }
}

fn update(this: &Snapshotter, UpdateSnapshot { snapshot, mask }: UpdateSnapshot) -> Result<Snapshot, Error> {
    let (new, paths) = (snapshot.unwrap_or_default(), mask.map(|mask| mask.paths).filter(|paths| !paths.is_empty()));
    this.records.relabel(&new.name, |labels| {
        for path in paths.unwrap_or(vec!["labels".into()]) {
            match path.strip_prefix("labels.") {
                Some(key) => drop(labels.insert(key.into(), new.labels.get(key).cloned().unwrap_or_default())),
                None if path == "labels" => labels.clone_from(&new.labels),
                None => return Err(invalid(format!("a snapshot's {path:?} cannot be changed"))),
            }
        }
        Ok(())
    })
}

/// The newest come first, because containerd takes the first match for the layer that it has just been told exists.
fn list(this: &Snapshotter, ListSnapshots { filters }: &ListSnapshots) -> Result<Vec<SnapshotList>, Error> {
    let mut snapshots = Vec::new();
    for snapshot in this.records.all().into_iter().map(|record| record.info) {
        let matching = filters.iter().map(|filter| {
            matches(filter, &snapshot).ok_or_else(|| invalid(format!("the filter {filter:?} is not supported")))
        });
        if filters.is_empty() || matching.collect::<Result<Vec<_>, _>>()?.contains(&true) {
            snapshots.push(snapshot);
        }
    }
    Ok(snapshots.chunks(100).map(|batch| SnapshotList { snapshots: batch.into() }).collect())
}

/// A filter is conditions with commas between them, such as `labels."a.b"==c,parent!="d",name`.
fn matches(mut filter: &str, snapshot: &Snapshot) -> Option<bool> {
    /// Takes a quoted word, or else one that ends at any of `ends`.
    fn word(text: &mut &str, ends: &[char]) -> Option<String> {
        let mut quoted = serde_json::Deserializer::from_str(text).into_iter();
        let (word, length) = match text.starts_with('"') {
            true => (quoted.next()?.ok()?, quoted.byte_offset()),
            false => text.split(ends).next().map(|word| (word.into(), word.len()))?,
        };
        *text = &text[length..];
        Some(word)
    }
    let mut all = true;
    loop {
        let field = match &*word(&mut filter, &['.', '=', '!', '~', ','])? {
            "name" => Some(&*snapshot.name),
            "parent" => Some(&*snapshot.parent),
            "kind" => ["unknown", "view", "active", "committed"].get(snapshot.kind as usize).copied(),
            "labels" => {
                filter = filter.strip_prefix('.')?;
                snapshot.labels.get(&word(&mut filter, &['=', '!', '~', ','])?).map(String::as_str)
            }
            _ => return None,
        };
        all &= match filter.split_at_checked(2) {
            Some((operator @ ("==" | "!="), rest)) => {
                filter = rest;
                (field == Some(&word(&mut filter, &[','])?)) == (operator == "==")
            }
            _ => field.is_some(),
        };
        if filter.is_empty() {
            return Some(all);
        }
        filter = filter.strip_prefix(',')?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_matched_or_refused() {
        let snapshot = Snapshot {
            name: "k8s.io/1/a, b".into(),
            labels: [("a.io/ref".into(), "sha256:1".into())].into(),
            ..Snapshot::default()
        };
        for (filter, expected) in [
            (r#"labels."a.io/ref"==sha256:1,parent=="""#, Some(true)),
            (r#"labels."a.io/ref"==sha256:1,parent=="other""#, Some(false)),
            (r#"name=="k8s.io/1/a, b",labels.other!=1"#, Some(true)),
            ("labels.other", Some(false)),
            ("name~=k8s", None),
            ("size==1", None),
        ] {
            assert_eq!(matches(filter, &snapshot), expected, "{filter}");
        }
    }
}
