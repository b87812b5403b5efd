//! Tells the operator whether an image starts lazily, and if it does not, why and what to do.

use crate::{
    ops::{ImageReport, LayerReport},
    starts::timing::StartMode,
    ztoc::LayerState,
};

#[derive(Clone, Copy)]
pub enum Mood {
    Good,
    Neutral,
    Bad,
}

pub struct Advice {
    pub mood: Mood,
    pub headline: &'static str,
    pub detail: String,
}

/// The advice goes by this many of the latest starts.
const RECENT: usize = 20;
const DOCTOR: &str = "Run soci-proxy doctor with this image on such a node: it names the setting to change.";

pub fn advise(image: &ImageReport, is_stopped: bool) -> Advice {
    let advice = |mood, headline, detail: &str| Advice { mood, headline, detail: detail.into() };
    let (starts, bytes) =
        (image.starts, |layers: &[&LayerReport]| layers.iter().map(|layer| layer.size as f64).sum::<f64>());
    let (whole, lazy): (Vec<_>, Vec<_>) =
        image.layers.iter().partition(|layer| matches!(layer.state, LayerState::Unindexed { .. }));
    let obstacle = whole.iter().max_by_key(|layer| layer.size).and_then(|layer| match &layer.state {
        LayerState::Unindexed { reason, remedy } => {
            Some(format!("Nodes download layer {} whole: {reason}. {remedy}", layer.digest.short()))
        }
        _ => None,
    });
    let lately = |outcomes: &[StartMode]| {
        image.timeline.latest.iter().take(RECENT).any(|start| outcomes.contains(&start.outcome))
    };
    if image.denied {
        advice(
            Mood::Bad,
            "Denied",
            "An operator has denied this image or one of its layers. soci-proxy allow lifts that.",
        )
    } else if is_stopped {
        advice(
            Mood::Bad,
            "Lazy starts are stopped",
            "An operator has stopped them for the region. soci-proxy resume-lazy lifts that.",
        )
    } else if let Some(refusal) = &image.refusal {
        advice(Mood::Bad, "Not lazy", &format!("It gets no index: {refusal}. Build and push the image again."))
    } else if let Some(failure) = image.failure.as_ref().filter(|_| image.index.is_none()) {
        advice(Mood::Bad, "Its index could not be built", &format!("The cause: {failure}. The next pull tries again."))
    } else if image.index.is_none() && image.layers.iter().any(|layer| layer.state.is_under_way()) {
        advice(
            Mood::Neutral,
            "Being indexed",
            "Nodes that ask now wait for the index. soci-proxy warm does this ahead of the first pull.",
        )
    } else if let Some(obstacle) = obstacle.filter(|_| lazy.is_empty() || bytes(&whole) > bytes(&lazy)) {
        advice(Mood::Bad, if lazy.is_empty() { "Not lazy" } else { "Mostly not lazy" }, &obstacle)
    } else if image.index.is_none() && starts.lazy == 0 {
        advice(
            Mood::Neutral,
            "No index yet",
            "No node has asked for a v1 index. The first that does has it built, as does soci-proxy warm.",
        )
    } else if lately(&[StartMode::NotAsked]) {
        let headline =
            if !lately(&[StartMode::Lazy]) { "Indexed, but nodes pull it in full" } else { "Lazy on some nodes only" };
        let cause = "Nodes downloaded it without asking for its index: their snapshotter is missing, has SOCI v1 off, \
                     pulls in parallel, or knows the proxy only as a mirror.";
        advice(Mood::Bad, headline, &format!("{cause} {DOCTOR}"))
    } else if lately(&[StartMode::Stopped]) {
        let detail = "Some nodes pulled it in full while an operator had stopped lazy starts. They remember that it had \
                      no index until their snapshotter restarts. Nothing is wrong with them.";
        advice(Mood::Neutral, "Lazy on new nodes", detail)
    } else if lately(&[StartMode::GaveUp, StartMode::NoIndex]) {
        let detail = "Some nodes asked before the index was there, and remember that until their snapshotter restarts. \
                      Warm the image before its first pull, or raise index_wait.";
        advice(Mood::Neutral, "Lazy on new nodes", detail)
    } else if starts.lazy == 0 {
        advice(Mood::Good, "Ready to start lazily", "It has an index. No node has started it through the proxy yet.")
    } else {
        advice(Mood::Good, "Lazy", "Every node that has lately started it got its index.")
    }
}
