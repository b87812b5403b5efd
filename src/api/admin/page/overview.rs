//! The main status page: totals, builds, images, upstreams and cache tiers.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{extract::State, response::Response};
use maud::{Markup, html};

use super::{Admin, frame, list, seconds_ago, size, totals};
use crate::{
    api::admin::{FirstSteps, api::DAYS},
    cache::Tier,
    ops::Filter,
    telemetry::metrics::{SENT, TIERS},
    upstream::UpstreamState,
    ztoc::BuildProgress,
};

pub async fn page(State(admin): State<Arc<Admin>>, filter: Filter) -> Response {
    admin.timing.catch_up().await;
    let (filter, builds) = (Filter { limit: list::A_PAGE, lazy_within: None, ..filter }, admin.builds.all());
    let (listing, days) = tokio::join!(Box::pin(admin.listings.list(&filter)), admin.timing.days(DAYS));
    let is_empty = filter.search.is_empty() && listing.as_ref().is_ok_and(|listing| listing.total == 0);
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
        @match &days {
            _ if is_empty => (first_steps(&admin.first_steps)),
            Ok(days) => (totals::figures(days)),
            Err(error) => p.notice.bad { "The totals cannot be read: " (error) },
        }
        @if !builds.is_empty() {
            section {
                h2 { "Builds" }
                table.cards { @for (layer, build) in &builds {
                    tr {
                        td.whole { (build.repository) " " code { (layer.short()) } }
                        td.number { (size(build.size)) }
                        td.wide.whole { @match build.progress {
                            BuildProgress::Queued => span.quiet { "Waiting for its turn" },
                            BuildProgress::Elsewhere => span.quiet { "Another replica is building it" },
                            BuildProgress::Building(done) => progress value=(done) max=(build.size) {},
                        } }
                    }
                } }
            }
        }
        @if !is_empty { section {
            h2 { "Images" (list::search_form("./", &filter, "Name, tag or digest")) }
            @match &listing {
                Err(error) => p.notice.bad { "They cannot be listed: " (error) },
                Ok(listing) => {
                    @if listing.unsearched > 0 {
                        p.notice.neutral {
                            "The tags of " (listing.unsearched) " older images are still being read. Search again in a moment."
                        }
                    }
                    @if listing.total == 0 { p.quiet { "No image matches this search." } } @else { (list::images(&listing.images)) }
                    (list::pager("./", &filter, listing.total))
                },
            }
        } }
        @if let Ok(days) = &days { @if !days.is_empty() { (totals::by_day(days)) } }
        div.columns { (upstreams(&admin)) (tiers(&admin)) }
    };
    // A page that reloads itself would wipe out a search that is being typed, so the builds' progress waits for a reload.
    frame(&admin, "Status", false, content)
}

fn first_steps(FirstSteps { pull_url, image, node_commands }: &FirstSteps) -> Markup {
    html! { section {
        h2 { "No image has been pulled yet" }
        p { "Nodes pull from " code { (pull_url) } ". Index an image now, so that its first start is quick:" }
        pre { "soci-proxy warm " (image) }
        p { "Then set a node up, and pull the image there:" }
        pre { (node_commands.join("\n")) }
    } }
}

fn upstreams(admin: &Admin) -> Markup {
    html! { section {
        h2 { "Upstreams" }
        table { @for upstream in admin.upstreams.health() {
            tr {
                td { (upstream.name) }
                td {
                    @match upstream.state {
                        UpstreamState::NotAsked => span.quiet { (upstream.state.name()) },
                        UpstreamState::Answering => span.tag.good { (upstream.state.name()) },
                        state => span.tag.bad { (state.name()) },
                    }
                    @if let Some(seconds) = upstream.seen_seconds_ago { " " span.quiet { (seconds_ago(seconds)) } }
                    @if let Some(left) = upstream.pulls_left { span.quiet { "; " (left) " pulls left" } }
                }
            }
        } }
    } }
}

fn tiers(admin: &Admin) -> Markup {
    let (held, sent) = (admin.cache.use_of_tiers(), SENT.each_ref().map(|tier| tier.load(Relaxed)));
    html! { section {
        h2 { "Tiers" }
        table {
            tr { th { "Tier" } th.number { "Sent" } th { "Holds" } }
            @for (nth, tier) in TIERS.iter().enumerate() {
                tr {
                    td.capital { (tier) }
                    td.number { (size(sent[nth])) }
                    td.wide { @match (held.get(nth), admin.store.bucket_status().filter(|_| nth == Tier::Bucket as usize)) {
                        (Some(&(_, used, limit)), _) => {
                            progress value=(used) max=(limit) {} span.quiet { (size(used)) " of " (size(limit)) }
                        },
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
