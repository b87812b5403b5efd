//! Reads ECR push events from an SQS queue, warms the pushed images, and publishes or repacks them if a rule says so.
//!
//! An event only names a tag, which is then looked up, so neither order nor repetition matters. A message is deleted
//! once its work is done. Until then its visibility timeout is extended, and after a failure it is redelivered.

use std::{sync::Arc, time::Duration};

use aws_config::Region;
use aws_sdk_sqs::{
    Client,
    types::{Message, MessageSystemAttributeName::ApproximateReceiveCount},
};
use futures_util::future::OptionFuture;
use tokio::{sync::Semaphore, time::sleep};
use tracing::{debug, info, warn};

use crate::{
    base::{
        aws,
        fault::{Classify, Fault},
        tasks,
        turns::Turns,
    },
    config::{PieceSize, PushRule, Rules, SociVersion},
    ecr::PushEvent,
    manifests::Images,
    oci::{Reference, RepositoryId, Tag},
    ops::{Destination, Error, Publication, Publisher, Repacker, Warmer},
    repack, soci,
    store::{Key, Store},
    telemetry::Throttle,
    upstream::{Remote, Upstreams},
};

const AT_ONCE: usize = 4;
/// How long one receive call waits for a message. This and the next two constants are in seconds.
const LONG_POLL: i32 = 20;
/// The visibility timeout. If a replica dies, its message is redelivered after this time.
const HIDDEN_FOR: i32 = 60;
const LONGEST_PAUSE: i32 = 900;
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

pub struct PushQueue {
    pub queue: String,
    pub on_push: Vec<PushRule>,
    pub rules: Rules,
    pub images: Arc<Images>,
    pub warmer: Arc<Warmer>,
    pub publisher: Publisher,
    pub repacker: Repacker,
    /// A repository's images are repacked in turn, so that each reuses the layers of the one before.
    pub repacking: Turns<RepositoryId>,
    pub upstreams: Arc<Upstreams>,
    pub store: Arc<Store>,
}

impl PushQueue {
    pub async fn run(self: Arc<Self>) {
        let patience = aws_config::timeout::TimeoutConfig::builder()
            .operation_attempt_timeout(Duration::from_secs(LONG_POLL as u64 + 10));
        let sdk = region_of(&self.queue).into_iter().fold(aws::config(), |sdk, region| sdk.region(region));
        let client = Client::new(&sdk.timeout_config(patience.build()).load().await);
        let (events, turns, complaints) = (self, Arc::new(Semaphore::new(AT_ONCE)), Throttle::default());
        while let Ok(turn) = turns.clone().acquire_owned().await {
            let request = client
                .receive_message()
                .queue_url(&events.queue)
                .wait_time_seconds(LONG_POLL)
                .visibility_timeout(HIDDEN_FOR);
            match request.message_system_attribute_names(ApproximateReceiveCount).send().await {
                Ok(received) => {
                    let (events, client, message) =
                        (events.clone(), client.clone(), received.messages.into_iter().flatten().next());
                    tasks::start_job("the handling of a push", async move {
                        if let Some(message) = message {
                            events.take(&client, &message).await;
                        }
                        drop(turn);
                    });
                }
                Err(error) => {
                    if complaints.allows() {
                        warn!(queue = events.queue, cause = %aws::describe(&error), "cannot read the queue; pulls go on");
                    }
                    sleep(AFTER_A_FAILURE).await;
                }
            }
        }
    }

    async fn take(&self, client: &Client, message: &Message) {
        let (receipt, body) = (message.receipt_handle().unwrap_or_default(), message.body().unwrap_or_default());
        let hide = |seconds| {
            client
                .change_message_visibility()
                .queue_url(&self.queue)
                .receipt_handle(receipt)
                .visibility_timeout(seconds)
                .send()
        };
        let keep_hidden = async {
            loop {
                sleep(Duration::from_secs(HIDDEN_FOR as u64 / 3)).await;
                let _ = hide(HIDDEN_FOR).await;
            }
        };
        let outcome = tokio::select! { outcome = self.handle(body) => outcome, never = keep_hidden => never };
        let said = match outcome {
            Ok(()) => client
                .delete_message()
                .queue_url(&self.queue)
                .receipt_handle(receipt)
                .send()
                .await
                .map(drop)
                .map_err(|error| aws::describe(&error)),
            Err(error) => {
                let tries = message
                    .attributes()
                    .and_then(|known| known.get(&ApproximateReceiveCount)?.parse().ok())
                    .unwrap_or(1_u32);
                let seconds = LONGEST_PAUSE.min(1 << tries.min(10));
                warn!(%error, tries, seconds, "a push could not be handled; its event will come back");
                hide(seconds).await.map(drop).map_err(|error| aws::describe(&error))
            }
        };
        if let Err(cause) = said {
            warn!(queue = self.queue, %cause, "cannot delete or postpone the event, so it will come back");
        }
    }

    /// Handles one event. It returns an error only if another try may succeed.
    async fn handle(&self, body: &str) -> Result<(), Error> {
        let push = match PushEvent::parse(body) {
            Ok(Some(push)) => push,
            Ok(None) => return Ok(()),
            Err(cause) => {
                let key = Key::event(body);
                self.store.put_best_effort(&key, body.to_owned().into()).await;
                warn!(cause, record = %key, "a malformed event was set aside");
                return Ok(());
            }
        };
        let Some(upstream) = push.registries.iter().find_map(|name| self.upstreams.named(name)) else {
            debug!(repository = %push.repository, "a push to a registry that is not an upstream");
            return Ok(());
        };
        let remote = Remote::new(upstream, push.repository);
        let rule = self.on_push.iter().find(|rule| rule.matches(remote.registry(), remote.repository(), &push.tag));
        if rule.is_none() && !self.on_push.is_empty() {
            return Ok(());
        }
        let (tag, reference) = (&push.tag, Reference::Tag(push.tag.clone()));
        let unless_lasting = |outcome: Result<(), Error>| match outcome {
            Err(error) if matches!(error.fault(), Fault::Impossible | Fault::Denied | Fault::NotFound) => {
                info!(repository = %remote, %tag, "skipping a push: {error}");
                Ok(())
            }
            outcome => outcome,
        };
        let work = async {
            let source = self.images.original(&remote, &reference).await?;
            if soci::source_of(&source).or(repack::source_of(&source)).is_some() {
                return Ok(());
            }
            self.warmer.warm(&remote, &reference, &source, &[]).await?;
            info!(repository = %remote, %tag, digest = %source.digest, "warmed a pushed image");
            let Some(rule) = rule else { return Ok(()) };
            // An image that gets no index can still be repacked, and the other way round.
            let published = OptionFuture::from(rule.publish.map(|version| self.publish(&remote, tag, version))).await;
            let repacked = OptionFuture::from(rule.repacks().then(|| self.repack(&remote, tag, rule.split))).await;
            [published, repacked].into_iter().flatten().try_for_each(unless_lasting)
        };
        unless_lasting(Box::pin(work).await)
    }

    async fn publish(&self, remote: &Remote, tag: &Tag, version: SociVersion) -> Result<(), Error> {
        let prefetch = self.rules.of(remote.id()).prefetch_variants;
        let options = Publication { version, destination: Destination::default(), prefetch, profiles: None };
        let published = self.publisher.publish(remote, &Reference::Tag(tag.clone()), &options, &drop).await?;
        info!(repository = %remote, %tag, ?published, "published a pushed image's index");
        Ok(())
    }

    async fn repack(&self, remote: &Remote, tag: &Tag, split: Option<PieceSize>) -> Result<(), Error> {
        let _turn = self.repacking.wait(remote.id().clone()).await;
        let (destination, reference) = (Destination::default(), Reference::Tag(tag.clone()));
        let report = |step: String| info!(repository = %remote, %tag, step, "repacking a pushed image");
        let (own_tag, copy) =
            self.repacker.repack((remote, &reference), (&destination, split), &report, &|_| ()).await?;
        self.warmer.cache_only(remote, &copy).await?;
        info!(repository = %remote, tag = %own_tag, digest = %copy.digest, "pushed and cached a repacked copy");
        Ok(())
    }
}

/// Returns the region in a queue's URL. Its host is `sqs.<region>.<domain>`, which a VPC endpoint's name may precede,
/// or `<region>.queue.<domain>`.
fn region_of(queue: &str) -> Option<Region> {
    let url = url::Url::parse(queue).ok()?;
    let labels = Vec::from_iter(url.domain()?.split('.'));
    let region = labels.windows(2).find_map(|pair| match *pair {
        ["sqs" | "sqs-fips", region] | [region, "queue"] => Some(region),
        _ => None,
    })?;
    (region.contains('-') && region.ends_with(|last: char| last.is_ascii_digit()))
        .then(|| Region::new(region.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queues_region_comes_from_its_url() {
        for (host, region) in [
            ("sqs.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("sqs-fips.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("sqs.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("ap-south-1.queue.amazonaws.com", Some("ap-south-1")),
            ("vpce-0a1-b2.sqs.us-east-2.vpce.amazonaws.com", Some("us-east-2")),
            ("sqs.example.com", None),
            ("127.0.0.1:5000", None),
        ] {
            assert_eq!(region_of(&format!("https://{host}/123456789012/pushes")), region.map(Region::from_static));
        }
    }
}
