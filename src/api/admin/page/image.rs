//! The status page of one image: whether it starts lazily, how long that takes, and what is cached and read of it.

use std::sync::Arc;

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};

use super::{Admin, chart, class, duration, figure, frame, list, size};
use crate::{
    api::admin::{advice::advise, extract::ImageQuery},
    oci::Reference,
    ops::{self, Filter, ImageReport, LayerReport, Row},
    starts::CELLS,
    upstream::Remote,
};

/// The name may be anything that a search finds. If it stands for several images, they are listed.
pub async fn page(State(admin): State<Arc<Admin>>, ImageQuery { request, .. }: ImageQuery) -> Response {
    let name = request.image;
    let other = |status: StatusCode, content: Markup| {
        (status, frame(&admin, "Image", false, html! { h1 { (name) } (content) })).into_response()
    };
    admin.timing.catch_up().await;
    let shown = async {
        let rows = find(&admin, &name).await?;
        if rows.len() > 1 {
            return Ok(Some(other(
                StatusCode::OK,
                html! { p.quiet { "This name stands for several images." } section { (list::images(&rows)) } },
            )));
        }
        let Some(((remote, reference), row)) =
            rows.first().and_then(|row| Some((admin.upstreams.locate(&row.image).ok()?, row)))
        else {
            return Ok(None);
        };
        let Reference::Digest(digest) = reference else { return Ok(None) };
        let Some(image) = admin.reports.look_up(&remote, digest).await? else { return Ok(None) };
        Ok::<_, ops::Error>(Some(show(&admin, &remote, row, &image).await))
    };
    match Box::pin(shown).await {
        Ok(Some(page)) => page,
        Ok(None) => other(
            StatusCode::NOT_FOUND,
            html! { p.notice.bad { "No such image has been pulled or warmed through the proxy." } },
        ),
        Err(error) => other(StatusCode::SERVICE_UNAVAILABLE, html! { p.notice.bad { (error) } }),
    }
}

async fn find(admin: &Admin, name: &str) -> Result<Vec<Row>, ops::Error> {
    let located = admin.upstreams.locate(name).ok();
    let rows = match &located {
        Some((remote, reference)) => admin.listings.resolve(remote.id(), reference).await?,
        None => Vec::new(),
    };
    // A full name that leads nowhere must not open another image that happens to match a search for it.
    let is_full =
        located.is_some() && name.contains('/') && name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if !rows.is_empty() || is_full || name.trim().is_empty() {
        return Ok(rows);
    }
    Ok(admin.listings.list(&Filter { search: name.into(), limit: list::A_PAGE, ..Filter::default() }).await?.images)
}

async fn show(admin: &Admin, remote: &Remote, listed: &Row, image: &ImageReport) -> Response {
    let (advice, mut layers) = (advise(image, admin.policy.decisions().lazy_stopped), Vec::new());
    for layer in &image.layers {
        layers.push(row(admin, remote, layer).await);
    }
    let usage = admin.reports.usage(remote, image).await;
    let copies: u64 = image.layers.iter().filter_map(|layer| Some(layer.gzip_copy.as_ref()?.size)).sum();
    // A node that had most of the layers would make lazy starts look quicker than they are.
    let lazy =
        image.timeline.latest.iter().filter(|start| start.outcome.is_lazy() && start.needed_bytes >= listed.size / 2);
    let (mut times, full) = (Vec::from_iter(lazy.filter_map(|start| start.duration_ms)), image.timeline.full_pull);
    times.sort_unstable();
    let median = times.get(times.len().saturating_sub(1) / 2).map_or("No time yet".into(), |&time| duration(time));
    let basis = if full.is_estimate { "an estimate" } else { "to download, and longer to unpack" };
    let content = html! {
        h1 { (remote) (list::tags(listed)) }
        p {
            (list::state(listed)) " " span.quiet {
                (listed.platform.as_deref().unwrap_or_default()) " " code { (image.digest) }
            }
        }
        p.notice.(class(advice.mood)) { strong { (advice.headline) "." } " " (advice.detail) }
        section.figures {
            (figure("Lazy starts", &image.starts.lazy.to_string(), &format!("and {} in full", image.starts.full)))
            (figure("A lazy start takes", &median, "the median, on a new node"))
            (figure("A full pull takes", &duration(full.duration_ms), basis))
            (figure("Size", &size(listed.size), "compressed"))
            @if copies > 0 { (figure("Gzip copies", &size(copies), "stored beside its zstd layers")) }
        }
        (chart::starts(&image.timeline))
        section {
            h2 {
                "Layers" span.legend {
                    span { span.key.cached {} "On disk" } span { span.key.read {} "Read by lazy nodes" }
                }
            }
            table.cards { @for layer in layers { (layer) } }
        }
        @match &usage {
            Ok(usage) if usage.read.is_empty() => {},
            Ok(usage) => (chart::files(usage)),
            Err(error) => p.notice.bad { "Its files cannot be listed: " (error) },
        }
        @if !image.annotations.is_empty() {
            section {
                h2 { "Annotations" }
                table { @for (key, value) in &image.annotations { tr { td { code { (key) } } td { (value) } } } }
            }
        }
    };
    let is_live = image.layers.iter().any(|layer| layer.state.is_under_way());
    frame(admin, &remote.to_string(), is_live, content)
}

async fn row(admin: &Admin, remote: &Remote, layer: &LayerReport) -> Markup {
    // Lazy nodes read the copy of a layer that has one, so the map is of that.
    let (blob, blob_size) =
        layer.gzip_copy.as_ref().map_or((layer.digest, layer.size), |copy| (copy.digest, copy.size));
    let cached = admin.cache.map_of(remote.registry(), blob, blob_size, CELLS).await;
    let read = admin.lazy_reads.map_of_reads(remote.id(), layer.digest);
    html! { tr {
        td.fixed { code { (layer.digest.short()) } }
        td.number { (size(layer.size)) }
        td.widest.whole {
            svg.map viewBox={ "0 0 " (CELLS) " 1" } preserveAspectRatio="none" role="img" aria-label="What is on disk, and what was read" {
                @for (name, cells) in [("cached", &cached), ("read", &read)] {
                    path.(name) d={ @for (cell, _) in cells.iter().enumerate().filter(|(_, is_set)| **is_set) { "M" (cell) " 0h1v1h-1z" } } {}
                }
            }
            span.quiet.capital {
                (layer.state.describe(layer.size))
                @if let Some(held) = layer.in_bucket { "; " (size(held)) " in the bucket" }
                @if let Some(copy) = &layer.gzip_copy {
                    "; its gzip copy takes " (size(copy.size)) ", with " (size(copy.on_disk)) " on disk"
                    @if let Some(held) = copy.in_bucket { " and " (size(held)) " in the bucket" }
                }
                @if let Some(learnt) = &layer.profile { "; a start reads " (size(learnt.bytes())) }
            }
        }
    } }
}
