//! Draws an image's starts as bars, below one for a full pull, and lists the files that they read.

use maud::{Markup, html};

use super::{duration, size};
use crate::starts::{
    learning::{FileUsage, PathUsage},
    timing::{StartHistory, StartReport},
};

const DRAWN: usize = 20;

/// Each part is a class, and its first and last milliseconds. A later part covers an earlier one.
fn bar(longest: u64, parts: &[(&str, u64, u64)]) -> Markup {
    html! { svg.bar viewBox={ "0 0 " (longest.max(1)) " 1" } preserveAspectRatio="none" aria-hidden="true" {
        @for &(name, from, until) in parts.iter().filter(|(_, from, until)| from < until) {
            rect.(name) x=(from) width=(until - from) height="1" {}
        }
    } }
}

pub fn starts(StartHistory { latest, full_pull }: &StartHistory) -> Markup {
    let drawn = &latest[..latest.len().min(DRAWN)];
    let longest = drawn.iter().filter_map(|start| start.duration_ms).fold(full_pull.duration_ms, u64::max);
    html! { section {
        h2 {
            "Starts"
            span.legend {
                span { span.key.waiting {} "Index wait" }
                span { span.key.read {} "Prefetch" }
                span { span.key.cached {} "Other reads" }
                span { span.key.full {} "Full pull" }
            }
        }
        table.cards {
            tr {
                td.whole {
                    strong { "A full pull" } div.quiet { @if full_pull.is_estimate { "An estimate, from its size" } @else { "The median download, without the unpacking" } }
                }
                td.wide.whole {
                    (bar(longest, &[(if full_pull.is_estimate { "estimate" } else { "full" }, 0, full_pull.duration_ms)]))
                }
                td.number { @if full_pull.is_estimate { "about " } (duration(full_pull.duration_ms)) }
            }
            @for start in drawn { (row(start, longest)) }
        }
        p.quiet {
            @if latest.is_empty() { "No start of this image has been seen yet. " }
            "A time runs from the node's first request until its reads fell quiet. The proxy cannot see what follows: the "
            "rest of a full pull's unpacking, which can take longer than its download, or the container's own work."
        }
    } }
}

fn row(start: &StartReport, longest: u64) -> Markup {
    let (time, rest) = (start.duration_ms.unwrap_or(0), if start.outcome.is_lazy() { "cached" } else { "full" });
    let prefetch = ("read", start.prefetch_from_ms, start.prefetch_until_ms.min(time));
    html! { tr {
        td.whole { (start.node) div.quiet { (start.began_at) } }
        td.wide.whole {
            (bar(longest, &[(rest, 0, time), ("waiting", 0, start.index_wait_ms.min(time)), prefetch]))
            div.quiet.capital {
                (start.outcome.describe())
                @if start.index_wait_ms >= 100 { "; waited " (duration(start.index_wait_ms)) " for the index" }
                @if start.prefetch_bytes > 0 { "; prefetched " (size(start.prefetch_bytes)) }
                "; received " (size(start.sent_bytes))
            }
        }
        td.number { (start.duration_ms.map_or("not timed".into(), duration)) @if !start.is_over { div.quiet { "so far" } } }
    } }
}

pub fn files(usage: &FileUsage) -> Markup {
    let path = |share: &PathUsage| html! { code { "/" (share.path) } };
    html! { div.columns {
        section {
            h2 { "Read at the start" span.quiet { (size(usage.all_read.read)) " in " (usage.all_read.files) " files" } }
            table { @for file in &usage.read {
                tr {
                    td { (path(file)) } td.number { (size(file.read)) @if file.read < file.size { div.quiet { "of " (size(file.size)) } } }
                }
            } }
        }
        section {
            h2 {
                "Never read at the start" span.quiet {
                    (size(usage.all_unread.size)) " in " (usage.all_unread.files) " files"
                }
            }
            table { @for own in &usage.unread {
                tr {
                    td { (path(own)) } td.number { (size(own.size)) @if own.files > 1 { div.quiet { (own.files) " files" } } }
                }
            } }
            p.quiet {
                "These are the largest, in the lazy layers. The container may need them later, so test before you remove any."
            }
        }
    } }
}
