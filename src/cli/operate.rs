//! The commands that change what a running proxy does, each of which is one action of its admin API.

use anyhow::Result;

use super::{api::Connection, show::Output};
use crate::{api::admin::ImageRequest, ops::Action};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep an image cached and indexed, whether it is used or not
    Pin(OnImage),
    /// Let an image be evicted again
    Unpin(OnImage),
    /// Remove an image's layers from every cache tier; its index stays
    Purge(OnImage),
    /// Forget what was learnt of an image's starts
    Reset(OnImage),
    /// Refuse to serve an image, or any manifest or layer by its digest
    Deny(OnImage),
    /// Serve a denied image or digest again
    Allow(OnImage),
    /// Have nodes pull in full, in the whole region; running containers keep reading
    #[command(visible_alias = "stop")]
    StopLazy(Output),
    /// Let nodes start lazily again
    #[command(visible_alias = "resume")]
    ResumeLazy(Output),
}

#[derive(clap::Args)]
pub struct OnImage {
    /// The image, named as a pod would name it
    image: String,
    #[command(flatten)]
    output: Output,
}

pub fn run(command: Command) -> Result<()> {
    let regional = |output| OnImage { image: String::new(), output };
    let (action, OnImage { image, output }, done) = match command {
        Command::Pin(on) => (Action::Pin, on, "is pinned. To fetch it now, run `soci-proxy warm`"),
        Command::Unpin(on) => (Action::Unpin, on, "is not pinned"),
        Command::Purge(on) => (Action::Purge, on, "is purged, but for the layers that a pinned image has"),
        Command::Reset(on) => (Action::Reset, on, "is learnt again from its next start"),
        Command::Deny(on) => {
            (Action::Deny, on, "is denied. Nodes may fall back to its registry, so delete it there too")
        }
        Command::Allow(on) => (Action::Allow, on, "is allowed"),
        Command::StopLazy(output) => {
            (Action::StopLazy, regional(output), "are stopped, and running containers keep reading")
        }
        Command::ResumeLazy(output) => (Action::ResumeLazy, regional(output), "are resumed"),
    };
    let request = match image.trim().parse().ok().filter(|_| action.takes_digest()) {
        Some(digest) => ImageRequest { digest: Some(digest), ..ImageRequest::default() },
        None => ImageRequest { image: image.clone(), ..ImageRequest::default() },
    };
    let subject = if action.is_regional() { "Lazy starts" } else { image.trim() };
    let post = |connection: &Connection| connection.post(&action.to_string(), &request);
    output.show(post, |_: serde_json::Value| format!("{subject} {done}.\nEvery replica follows within 10 s.\n"))
}
