//! The main status page: totals, builds, recent images, upstreams and cache tiers.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{extract::State, response::Response};
use maud::{Markup, html};

use super::{Admin, ago, figure, frame, size};
use crate::{
    cache::Tier,
    catalog::Entry,
    clock::Timestamp,
    indexer::Progress,
    registry::Starts,
    store,
    telemetry::metrics::{FETCHED, SENT, TIERS},
};

const IMAGES: usize = 100;

struct Row(Entry, Starts, Option<Timestamp>);

pub async fn page(State(admin): State<Arc<Admin>>) -> Response {
    let (rows, builds) = (rows(&admin).await, admin.builds.all());
    let [sent, fetched] = [&SENT, &FETCHED].map(|tiers| tiers.each_ref().map(|tier| tier.load(Relaxed)));
    let (all_sent, from_upstream) = (sent.iter().sum::<u64>(), fetched[Tier::Upstream as usize]);
    let starts = rows.iter().flatten().map(|Row(entry, starts, _)| (starts.lazy, starts.full, entry.size));
    let (lazy, full, whole) = starts.fold((0, 0, 0_u64), |sum, (lazy, full, size)| {
        (sum.0 + lazy, sum.1 + full, sum.2.saturating_add(size.saturating_mul(lazy + full)))
    });
    let content = html! {
        @if let Err(error) = admin.policy.known_decisions() {
            p.notice.bad { "This replica serves nothing, because " (error) "." }
        }
        @if let Some(records) = admin.cache.crowding_records() {
            p.notice.bad {
                "Records take " (size(records)) " of the cache folder, and leave little or no room for layers. "
                "Raise cache_size, or shorten retention."
            }
        }
        section.figures {
            (figure("Lazy starts", &lazy.to_string(), &format!("and {full} in full")))
            (figure("Sent to nodes", &size(all_sent), &format!("for {} of images", size(whole))))
            (figure("From upstreams", &size(from_upstream), "for nodes and for indexing"))
            (figure("Saved upstream", &size(whole.max(all_sent).saturating_sub(from_upstream)), "against pulling directly"))
        }
        @if !builds.is_empty() {
            section {
                h2 { "Builds" }
                table { @for (layer, build) in &builds {
                    tr {
                        td { (build.repository) " " code { (layer.short()) } }
                        td.number { (size(build.size)) }
                        td.wide { @match build.progress {
                            Progress::Queued => span.quiet { "Waiting for its turn" },
                            Progress::Elsewhere => span.quiet { "Another replica is building it" },
                            Progress::Building(done) => progress value=(done) max=(build.size) {},
                        } }
                    }
                } }
            }
        }
        section {
            h2 { "Images" }
            @match &rows {
                Err(error) => p.notice.bad { "They cannot be listed: " (error) },
                Ok(rows) if rows.is_empty() => p.quiet { "No node has pulled an image through this proxy yet." },
                Ok(rows) => (images(rows)),
            }
        }
        div.columns { (upstreams(&admin)) (tiers(&admin, sent)) }
    };
    frame(&admin, "Status", !builds.is_empty(), content)
}

async fn rows(admin: &Admin) -> Result<Vec<Row>, store::Error> {
    let entries = admin.catalog.latest(IMAGES).await?;
    let read_at = admin.traffic.read_lazily_at(&entries).await?;
    let starts = |entry: &Entry| admin.traffic.starts(&entry.repository_id(), entry.digest);
    Ok(entries.iter().zip(read_at).map(|(entry, at)| Row(entry.clone(), starts(entry), at)).collect())
}

fn images(rows: &[Row]) -> Markup {
    html! {
        table {
            tr { th { "Image" } th.number { "Size" } th { "Starts" } th { "Read lazily" } }
            @for Row(entry, starts, read_at) in rows {
                tr {
                    td {
                        a href={ "image?name=" (entry.upstream) "/" (entry.repository) "@" (entry.digest) } {
                            (entry.upstream) "/" (entry.repository) @if let Some(tag) = entry.tags.last() { ":" (tag) }
                        }
                        " " code.quiet { (entry.digest.short()) }
                    }
                    td.number { (size(entry.size)) }
                    td {
                        @if starts.lazy > 0 { span.tag.good { (starts.lazy) " lazy" } " " }
                        @if starts.full > 0 { span.tag.bad { (starts.full) " full" } }
                        @if starts.lazy + starts.full == 0 { span.quiet { "None seen" } }
                    }
                    td.quiet { (read_at.map_or("Never".into(), ago)) }
                }
            }
        }
        @if rows.len() == IMAGES { p.quiet { "These are the latest. /api/v1/images lists more." } }
    }
}

fn upstreams(admin: &Admin) -> Markup {
    html! { section {
        h2 { "Upstreams" }
        table { @for (name, health) in admin.upstreams.health() {
            tr {
                td { (name) }
                td {
                    @match &health.last {
                        None => span.quiet { "Not asked yet" },
                        Some((at, None)) => { span.tag.good { "Answering" } " " span.quiet { (ago(*at)) } },
                        Some((at, Some(cause))) => { span.tag.bad { "Failing" } " " span.quiet { (ago(*at)) ": " (cause) } },
                    }
                    @if let Some(left) = health.pulls_left { span.quiet { "; " (left) " pulls left" } }
                }
            }
        } }
    } }
}

fn tiers(admin: &Admin, sent: [u64; 4]) -> Markup {
    let held = admin.cache.use_of_tiers();
    html! { section {
        h2 { "Tiers" }
        table {
            tr { th { "Tier" } th.number { "Sent" } th { "Holds" } }
            @for (nth, tier) in TIERS.iter().enumerate() {
                tr {
                    td.capital { (tier) }
                    td.number { (size(sent[nth])) }
                    td.wide { @match (held.get(nth), admin.store.bucket_status().filter(|_| nth == Tier::Bucket as usize)) {
                        (Some(&(_, used, limit)), _) => { progress value=(used) max=(limit) {} span.quiet { (size(used)) " of " (size(limit)) } },
                        (_, Some(bucket)) => {
                            span.quiet { (bucket.url) }
                            @if let Some(cause) = bucket.failure { " " span.tag.bad { "Failing" } " " (cause) }
                        },
                        _ => {},
                    } }
                }
            }
        }
    } }
}
