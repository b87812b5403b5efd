//! The status page of one image: whether it starts lazily, and what is cached and read of each layer.

use std::sync::Arc;

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};

use super::{Admin, class, figure, frame, size};
use crate::{
    admin::{advice::advise, extract::ImageQuery},
    learning::Learnt,
    oci::Reference,
    ops::LayerReport,
    registry::CELLS,
    upstream::Remote,
};

pub async fn page(State(admin): State<Arc<Admin>>, ImageQuery { request, .. }: ImageQuery) -> Response {
    let name = request.image;
    let problem = |status: StatusCode, cause: String| {
        (status, frame(&admin, "Image", false, html! { h1 { (name) } p.notice.bad { (cause) } })).into_response()
    };
    let Ok((remote, Reference::Digest(digest))) = admin.upstreams.locate(&name) else {
        return problem(StatusCode::NOT_FOUND, "This is not the name and digest of an image of an upstream.".into());
    };
    let (entry, image) = match admin.reports.look_up(&remote, digest).await {
        Ok(Some(found)) => found,
        Ok(None) => return problem(StatusCode::NOT_FOUND, "No node has pulled this image through the proxy.".into()),
        Err(error) => return problem(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    };
    let (advice, mut layers) = (advise(&image, admin.policy.decisions().lazy_stopped), Vec::new());
    for layer in &image.layers {
        layers.push(row(&admin, &remote, layer).await);
    }
    let hot: u64 = image.layers.iter().filter_map(|layer| layer.profile.as_ref()).map(Learnt::bytes).sum();
    let copies: u64 = image.layers.iter().filter_map(|layer| Some(layer.gzip_copy.as_ref()?.size)).sum();
    let content = html! {
        h1 { (remote) @for tag in &entry.tags { " " span.tag.neutral { (tag) } } @if image.pinned { " " span.tag.good { "Pinned" } } }
        p { code.quiet { (digest) } }
        p.notice.(class(advice.mood)) { strong { (advice.headline) "." } " " (advice.detail) }
        section.figures {
            (figure("Lazy starts", &image.starts.lazy.to_string(), "got its index"))
            (figure("Full pulls", &image.starts.full.to_string(), "downloaded its largest layer"))
            (figure("Size", &size(entry.size), "compressed"))
            (figure("A start reads", &if hot > 0 { size(hot) } else { "Not known".into() }, "uncompressed, as learnt"))
            @if copies > 0 { (figure("Gzip copies", &size(copies), "stored beside its zstd layers")) }
        }
        section {
            h2 { "Layers" span.legend { span.key.cached {} "On disk" span.key.read {} "Read by lazy nodes" } }
            table { @for layer in layers { (layer) } }
        }
        @if !image.annotations.is_empty() {
            section {
                h2 { "Annotations" }
                table { @for (key, value) in &image.annotations { tr { td { code { (key) } } td { (value) } } } }
            }
        }
    };
    let is_live = image.layers.iter().any(|layer| layer.state.is_under_way());
    frame(&admin, &remote.to_string(), is_live, content)
}

async fn row(admin: &Admin, remote: &Remote, layer: &LayerReport) -> Markup {
    // Lazy nodes read the copy of a layer that has one, so the map is of that.
    let (blob, blob_size) =
        layer.gzip_copy.as_ref().map_or((layer.digest, layer.size), |copy| (copy.digest, copy.size));
    let cached = admin.cache.map_of(remote.registry(), blob, blob_size, CELLS).await;
    let read = admin.traffic.map_of_reads(remote.id(), layer.digest);
    html! { tr {
        td.fixed { code { (layer.digest.short()) } }
        td.number { (size(layer.size)) }
        td.widest {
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
