//! A stand-in for S3 that costs little CPU, can be as slow as a test wants, and records its requests. It keeps objects in
//! memory, checks no signature, and takes the parts of an upload only in order. MinIO remains the judge of correctness.

use std::{collections::BTreeMap, convert::Infallible, ops::Range, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    runtime::Runtime,
    time::{Instant, sleep, sleep_until},
};

use crate::{Launch, S3, aws_variables};

/// The bytes a second that S3 gives one connection.
const RATE: f64 = 90e6;

#[derive(Clone)]
struct Object {
    pieces: Arc<[Bytes]>,
    size: usize,
    etag: String,
    modified: Timestamp,
}

#[derive(Default)]
struct Shared {
    objects: BTreeMap<String, Object>,
    /// The pieces of the multipart uploads that are under way.
    uploads: BTreeMap<String, Vec<Bytes>>,
    /// Each request's method, and its key or the prefix that it lists.
    requests: Vec<(String, String)>,
    /// Before the answer to a read, and to a write.
    latency: [Duration; 2],
}

pub struct StandIn {
    pub address: String,
    shared: Arc<Mutex<Shared>>,
    _runtime: Runtime,
}

impl StandIn {
    /// These are assumed medians for S3 Standard, of which AWS says only that they are tens of milliseconds.
    pub const USUAL: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(45)];

    pub fn start(latency: [Duration; 2]) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).expect("a free port");
        let address = listener.local_addr().expect("a bound socket").to_string();
        let shared = Arc::new(Mutex::new(Shared { latency, ..Shared::default() }));
        let router = Router::new().fallback(answer).with_state(shared.clone());
        runtime.spawn(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), router).into_future());
        Self { address, shared, _runtime: runtime }
    }

    pub fn replica(&self, mut launch: Launch) -> Launch {
        launch.arguments.extend(["--bucket".into(), S3::BUCKET.into()]);
        launch.variables(aws_variables(&format!("http://{}", self.address)))
    }

    /// Every request takes this long from now on.
    pub fn slow_down(&self, latency: Duration) {
        self.shared.lock().latency = [latency; 2];
    }

    /// Makes every object older.
    pub fn age(&self, by: Duration) {
        self.shared.lock().objects.values_mut().for_each(|object| object.modified -= by);
    }

    /// Returns the requests since the last call, but for the replicas' checks of the bucket and their reads of the policy.
    pub fn take_requests(&self) -> Vec<(String, String)> {
        let mut requests = std::mem::take(&mut self.shared.lock().requests);
        requests.retain(|(_, key)| !key.ends_with("/_policy") && !key.contains("/_check-"));
        requests
    }

    /// The paths and sizes of the objects whose keys hold `part`.
    pub fn list(&self, part: &str) -> Vec<(String, usize)> {
        let objects = &self.shared.lock().objects;
        objects
            .iter()
            .filter(|(key, _)| key.contains(part))
            .map(|(key, own)| (format!("/cache/{key}"), own.size))
            .collect()
    }
}

async fn answer(State(shared): State<Arc<Mutex<Shared>>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let key = request.uri.path().trim_start_matches("/cache").trim_start_matches('/').replace("%3A", ":");
    let mut query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let prefix = query.find(|(name, _)| name == "prefix").map(|(_, prefix)| prefix.into_owned());
    let is_write = !request.method.is_safe();
    let latency = {
        let shared = &mut *shared.lock();
        let method = if prefix.is_some() { "LIST" } else { request.method.as_str() };
        shared.requests.push((method.into(), prefix.clone().unwrap_or(key.clone())));
        shared.latency[usize::from(is_write)]
    };
    let began = Instant::now();
    let Ok(pieces) = body.into_data_stream().try_collect::<Vec<_>>().await else {
        return refuse(400, "IncompleteBody");
    };
    let size = pieces.iter().map(Bytes::len).sum();
    sleep_until(began + Duration::from_secs_f64(size as f64 / RATE)).await;
    sleep(latency).await;

    let shared = &mut *shared.lock();
    let etag = format!("\"{}\"", Timestamp::now().as_nanosecond());
    if request.uri.query().is_some_and(|query| query.contains("upload")) {
        return upload(shared, &request, key, pieces, etag);
    }
    match (request.method.as_str(), prefix, shared.objects.get(&key)) {
        (_, Some(prefix), _) => list(&shared.objects, &prefix),
        ("GET" | "HEAD", _, Some(object)) => read(&request, object),
        ("GET" | "HEAD", ..) => refuse(404, "NoSuchKey"),
        ("PUT", _, Some(_)) if header(&request, "if-none-match").is_some() => refuse(412, "PreconditionFailed"),
        ("PUT", _, held)
            if header(&request, "if-match").is_some_and(|wanted| held.is_none_or(|own| own.etag != wanted)) =>
        {
            refuse(412, "PreconditionFailed")
        }
        ("PUT", ..) if header(&request, "x-amz-copy-source").is_none() => {
            let object = Object { pieces: pieces.into(), size, etag: etag.clone(), modified: Timestamp::now() };
            shared.objects.insert(key, object);
            [("etag", etag)].into_response()
        }
        ("DELETE", ..) => {
            shared.objects.remove(&key);
            StatusCode::NO_CONTENT.into_response()
        }
        _ => refuse(501, "NotImplemented"),
    }
}

fn upload(shared: &mut Shared, request: &Parts, key: String, pieces: Vec<Bytes>, etag: String) -> Response {
    match (request.method.as_str(), shared.uploads.remove(&key)) {
        ("POST", _) if request.uri.query().is_some_and(|query| !query.contains("uploadId")) => {
            shared.uploads.insert(key, Vec::new());
            "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>".into_response()
        }
        ("PUT", Some(earlier)) => {
            shared.uploads.insert(key, [earlier, pieces].concat());
            [("etag", etag)].into_response()
        }
        ("POST", Some(all)) => {
            let size = all.iter().map(Bytes::len).sum();
            shared.objects.insert(key, Object { pieces: all.into(), size, etag, modified: Timestamp::now() });
            "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>".into_response()
        }
        ("DELETE", _) => StatusCode::NO_CONTENT.into_response(),
        _ => refuse(404, "NoSuchUpload"),
    }
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}

fn refuse(status: u16, code: &str) -> Response {
    (StatusCode::from_u16(status).expect("a status"), format!("<Error><Code>{code}</Code></Error>")).into_response()
}

fn list(objects: &BTreeMap<String, Object>, prefix: &str) -> Response {
    let entries =
        objects.iter().filter(|(key, _)| key.starts_with(prefix)).map(|(key, Object { size, modified, .. })| {
            format!(
                "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>{modified:.3}</LastModified></Contents>"
            )
        });
    format!("<ListBucketResult>{}</ListBucketResult>", String::from_iter(entries)).into_response()
}

fn read(request: &Parts, Object { pieces, size, etag, .. }: &Object) -> Response {
    let parse = |text: &str| {
        let (first, last) = text.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..(last.parse::<usize>().ok()? + 1).min(*size))
    };
    let asked = header(request, "range").and_then(parse);
    if asked.as_ref().is_some_and(Range::is_empty) {
        return refuse(416, "InvalidRange");
    }
    let (Range { start, end }, began, mut offset) = (asked.clone().unwrap_or(0..*size), Instant::now(), 0);
    let paced = pieces.iter().filter_map(|piece| {
        let own = offset..offset + piece.len();
        offset = own.end;
        let (from, to) = (start.max(own.start), end.min(own.end));
        let due = began + Duration::from_secs_f64(to.saturating_sub(start) as f64 / RATE);
        (from < to).then(|| (piece.slice(from - own.start..to - own.start), due))
    });
    let body = stream::iter(Vec::from_iter(paced)).then(async |(piece, due)| {
        sleep_until(due).await;
        Ok::<_, Infallible>(piece)
    });
    let status = if asked.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let place = asked.map(|_| [("content-range", format!("bytes {start}-{}/{size}", end - 1))]);
    (status, place, [("etag", etag.clone()), ("content-length", (end - start).to_string())], Body::from_stream(body))
        .into_response()
}
