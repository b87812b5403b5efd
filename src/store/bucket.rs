//! The S3 client for the region's bucket, where all objects lie under one prefix. Every call has a timeout, and a slow
//! read is hedged with a second request.

mod check;
mod pieces;
mod whole;

use std::{env, error::Error as StdError, ops::Range, pin::pin, time::Duration};

use aws_sdk_s3::{
    Client,
    config::{RequestChecksumCalculation, ResponseChecksumValidation},
    error::{ProvideErrorMetadata, SdkError},
    primitives::{ByteStream, DateTime},
    types::{MetadataDirective, ServerSideEncryption},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

pub use self::pieces::joined;
use super::{Error, breaker::Breaker, latency::Latency};
use crate::{
    base::{aws, clock::Timestamp},
    config::BucketUrl,
    record::envelope,
    telemetry::{
        Throttle,
        metrics::{METRICS, label},
        trace,
    },
};

/// A read is sent a second time after this long. A healthy S3 gives a first byte in 100 to 200 ms at worst.
const HEDGE_AFTER: Duration = Duration::from_millis(300);
/// The timeout for the headers of a small call, and for a pause between the bytes of a body.
const PATIENCE: Duration = Duration::from_secs(3);
/// A write's timeout allows for a rate as low as this, in bytes a second.
const SLOWEST_WRITE: u64 = 1 << 20;

pub enum Condition<'a> {
    Always,
    Absent,
    /// The object still has this ETag.
    Unchanged(&'a str),
}

#[derive(Clone, PartialEq)]
pub struct Version {
    pub size: u64,
    pub etag: String,
}

/// An object in a listing.
pub struct BucketObject {
    pub path: String,
    pub size: u64,
    pub modified: Timestamp,
}

pub struct Download {
    /// The size and ETag of the whole object. The size is 0 if the object ends before the range starts.
    pub version: Version,
    body: ByteStream,
    held: Bytes,
}

impl Download {
    /// The next `length` bytes, or fewer at the end.
    pub async fn take(&mut self, length: usize) -> Result<Bytes, Error> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if self.held.is_empty() {
                let piece = timeout(PATIENCE, self.body.try_next())
                    .await
                    .map_err(|_| Error::Bucket("a read stalled".into()))?;
                let Some(piece) = piece.map_err(|error| Error::Bucket(aws::describe(&error)))? else { break };
                self.held = piece;
            }
            bytes.extend_from_slice(&self.held.split_to(self.held.len().min(length - bytes.len())));
        }
        Ok(bytes.into())
    }
}

#[derive(Clone)]
struct Failed {
    at: Timestamp,
    cause: String,
    lacks_bucket: bool,
}

pub struct Bucket {
    pub url: BucketUrl,
    kms_key: Option<String>,
    client: OnceCell<Client>,
    /// Reads and writes have separate breakers, because a bucket that is full or read-only can still be read.
    reads: Breaker,
    writes: Breaker,
    pub latency: Latency,
    complaints: Throttle,
    failure: Mutex<Option<Failed>>,
}

/// The inner error is an HTTP status that does not count as a failure: the object is absent, a condition did not hold,
/// or the range is beyond the end.
type Answered<T> = Result<Result<T, u16>, Error>;

impl Bucket {
    pub fn new(url: BucketUrl, kms_key: Option<String>) -> Self {
        let (client, reads, writes, latency, complaints, failure) = Default::default();
        Self { url, kms_key, client, reads, writes, latency, complaints, failure }
    }

    /// Creates the client on first use, because the SDK may take seconds to find its region and startup must not wait.
    async fn client(&self) -> &Client {
        let load = async || {
            let sdk = aws::config().load().await;
            // We have checksums of our own, and other stores refuse the SDK's.
            let config = aws_sdk_s3::config::Builder::from(&sdk)
                .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
                .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
                .force_path_style(sdk.endpoint_url().is_some() || env::var_os("AWS_ENDPOINT_URL_S3").is_some());
            Client::from_conf(config.build())
        };
        self.client.get_or_init(|| Box::pin(load())).await
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.url.prefix)
    }

    fn encryption(&self) -> Option<ServerSideEncryption> {
        self.kms_key.as_ref().map(|_| ServerSideEncryption::AwsKms)
    }

    /// Why a call failed, if one has in the last minute.
    pub fn recent_failure(&self) -> Option<String> {
        self.recently_failed().map(|failed| failed.cause)
    }

    fn recently_failed(&self) -> Option<Failed> {
        self.failure.lock().clone().filter(|failed| failed.at.age().as_secs() < 60)
    }

    /// Whether the last call that failed did so because there is no such bucket.
    pub fn is_missing(&self) -> bool {
        self.recently_failed().is_some_and(|failed| failed.lacks_bucket)
    }

    pub fn takes_writes(&self) -> bool {
        !self.writes.is_open()
    }

    /// Makes one S3 call, with a timeout and a circuit breaker. `written` is the size of a write, or `None` for a read.
    ///
    /// The SDK's futures take tens of KiB. They come boxed, because every caller's future would otherwise contain them,
    /// and each level of callers would copy them on the stack.
    async fn call<T, E>(
        &self,
        action: &str,
        written: Option<u64>,
        call: BoxFuture<'_, Result<T, SdkError<E>>>,
    ) -> Answered<T>
    where
        E: ProvideErrorMetadata + StdError + 'static,
    {
        let breaker = if written.is_some() { &self.writes } else { &self.reads };
        if breaker.is_open() {
            let cause = self.recent_failure().unwrap_or_default();
            return Err(Error::Bucket(format!("S3 calls are paused after two failures in a row: {cause}")));
        }
        let patience = PATIENCE + Duration::from_secs(written.unwrap_or(0) / SLOWEST_WRITE);
        let (began, mut lacks_bucket) = (Instant::now(), false);
        let answer = match timeout(patience, trace::child("bucket.request", call)).await {
            Ok(Ok(output)) => Ok(Ok(output)),
            Ok(Err(error)) => match (error.raw_response().map(|answer| answer.status().as_u16()), error.code()) {
                (_, Some("NoSuchBucket")) => {
                    lacks_bucket = true;
                    Err("it does not exist".into())
                }
                (Some(status @ (404 | 409 | 412 | 416)), _) => Ok(Err(status)),
                (Some(403), code) => {
                    Err(format!("{action} was refused ({})", code.unwrap_or("status 403").escape_debug()))
                }
                (Some(status), code) => {
                    Err(format!("{action} gave status {status} ({})", code.unwrap_or_default().escape_debug()))
                }
                (None, _) => Err(format!("{action} failed: {}", aws::describe(&error))),
            },
            Err(_) => Err(format!("{action} got no answer in {} s", patience.as_secs())),
        };
        breaker.note(answer.is_ok());
        if written.is_none() {
            self.latency.note(began.elapsed());
        }
        METRICS.bucket_requests.add(1, &[label("outcome", if answer.is_ok() { "ok" } else { "error" })]);
        if let Err(cause) = &answer {
            *self.failure.lock() = Some(Failed { at: Timestamp::now(), cause: cause.clone(), lacks_bucket });
        }
        answer.map_err(Error::Bucket).inspect_err(|error| {
            if self.complaints.allows() {
                warn!(bucket = %self.url, "{error}; carrying on without it");
            }
        })
    }

    pub async fn open(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Download>, Error> {
        let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        let request = self.client().await.get_object().bucket(&self.url.name).key(self.key(path)).set_range(range);
        let hedged = async {
            let mut first = pin!(request.clone().send());
            tokio::select! {
                answer = &mut first => answer,
                answer = async { sleep(HEDGE_AFTER).await; Box::pin(request.send()).await } => answer,
            }
        };
        Ok(match self.call("s3:GetObject, or s3:ListBucket,", None, hedged.boxed()).await? {
            Ok(output) => {
                let whole = output.content_range().and_then(|range| range.rsplit_once('/')?.1.parse().ok());
                let size = whole.unwrap_or(output.content_length.unwrap_or(0) as u64);
                Some(Download {
                    version: Version { size, etag: output.e_tag.unwrap_or_default() },
                    body: output.body,
                    held: Bytes::new(),
                })
            }
            Err(416) => Some(Download {
                version: Version { size: 0, etag: String::new() },
                body: ByteStream::default(),
                held: Bytes::new(),
            }),
            Err(_) => None,
        })
    }

    /// Reads a small object whole.
    pub async fn get(&self, path: &str) -> Result<Option<(Bytes, Version)>, Error> {
        const LARGEST: u64 = 64 << 20;
        let Some(mut download) = self.open(path, None).await? else { return Ok(None) };
        Ok(Some((download.take(download.version.size.min(LARGEST) as usize).await?, download.version)))
    }

    /// Writes a record in place of any other, unless a later version has written that. A record that `seems_new` is first
    /// written on the condition that there is none, which saves a read.
    pub async fn replace(&self, path: &str, payload: Bytes, seems_new: bool) -> Result<(), Error> {
        let record = Bytes::from(envelope::wrap(payload).concat());
        if !seems_new || self.put(path, record.clone(), Condition::Absent).await?.is_none() {
            self.refuse_newer(path).await?;
            self.put(path, record, Condition::Always).await?;
        }
        Ok(())
    }

    /// Fails if a later version has written the object.
    pub async fn refuse_newer(&self, path: &str) -> Result<(), Error> {
        match self.open(path, Some(0..envelope::HEADER as u64)).await? {
            Some(mut start) => Ok(envelope::refuse_newer(&start.take(envelope::HEADER + 1).await?)?),
            None => Ok(()),
        }
    }

    pub async fn head(&self, path: &str) -> Result<Option<Version>, Error> {
        let request = self.client().await.head_object().bucket(&self.url.name).key(self.key(path));
        let found = self.call("s3:GetObject, or s3:ListBucket,", None, request.send().boxed()).await?.ok();
        Ok(found.map(|found| Version {
            size: found.content_length.unwrap_or(0) as u64,
            etag: found.e_tag.unwrap_or_default(),
        }))
    }

    /// The new ETag, or `None` if the condition did not hold.
    pub async fn put(
        &self,
        path: &str,
        body: impl Into<ByteStream>,
        condition: Condition<'_>,
    ) -> Result<Option<String>, Error> {
        let (body, is_always) = (body.into().into_inner(), matches!(condition, Condition::Always));
        let spare = body.try_clone().filter(|_| is_always);
        let mut answer = self.put_once(path, body.into(), condition).await?;
        // Even with no condition, S3 may answer 409 while another write of the object is under way.
        if let (Err(409), Some(spare)) = (&answer, spare) {
            answer = self.put_once(path, spare.into(), Condition::Always).await?;
        }
        match answer {
            Err(status) if is_always => Err(Error::Bucket(format!("s3:PutObject gave status {status}"))),
            answer => Ok(answer.ok()),
        }
    }

    async fn put_once(&self, path: &str, body: ByteStream, condition: Condition<'_>) -> Answered<String> {
        let (size, request) =
            (body.size_hint().0, self.client().await.put_object().bucket(&self.url.name).key(self.key(path)));
        let request =
            request.set_server_side_encryption(self.encryption()).set_ssekms_key_id(self.kms_key.clone()).body(body);
        let request = match condition {
            Condition::Always => request,
            Condition::Absent => request.if_none_match("*"),
            Condition::Unchanged(etag) => request.if_match(etag),
        };
        let answer =
            self.call("s3:PutObject", Some(size), request.customize().disable_payload_signing().send().boxed()).await?;
        Ok(answer.map(|output| output.e_tag.unwrap_or_default()))
    }

    /// Copies an object onto itself, which resets its age for lifecycle rules.
    pub async fn renew(&self, path: &str, size: u64) -> Result<(), Error> {
        let request = self.client().await.copy_object().bucket(&self.url.name).key(self.key(path));
        let source = format!("{}/{}", self.url.name, self.key(path)).replace(':', "%3A").replace('=', "%3D");
        let request = request.copy_source(source).metadata_directive(MetadataDirective::Replace);
        let request = request.set_server_side_encryption(self.encryption()).set_ssekms_key_id(self.kms_key.clone());
        self.call("s3:PutObject", Some(size), request.send().boxed()).await.map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        let request = self.client().await.delete_object().bucket(&self.url.name).key(self.key(path));
        self.call("s3:DeleteObject", Some(0), request.send().boxed()).await.map(drop)
    }

    /// The objects whose paths start with `start`.
    pub async fn list(&self, start: &str) -> Result<Vec<BucketObject>, Error> {
        let (mut entries, mut next) = (Vec::new(), None);
        loop {
            let request = self.client().await.list_objects_v2().bucket(&self.url.name).prefix(self.key(start));
            let page = self.call("s3:ListBucket", None, request.set_continuation_token(next).send().boxed()).await?;
            let page = page.map_err(|status| Error::Bucket(format!("s3:ListBucket gave status {status}")))?;
            entries.extend(page.contents().iter().filter_map(|object| {
                let modified =
                    Timestamp(object.last_modified.and_then(|at: DateTime| at.to_millis().ok())?.try_into().ok()?);
                Some(BucketObject {
                    path: object.key()?.strip_prefix(&self.url.prefix)?.into(),
                    size: object.size? as u64,
                    modified,
                })
            }));
            next = page.next_continuation_token;
            if next.is_none() {
                return Ok(entries);
            }
        }
    }
}
