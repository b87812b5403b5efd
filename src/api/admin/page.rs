//! The status pages. They change nothing and run no script, and every value in them is escaped.

mod chart;
mod image;
mod list;
mod nodes;
mod overview;
mod totals;

use std::sync::Arc;

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use maud::{DOCTYPE, Markup, html};

use super::{Admin, advice::Mood};
use crate::{base::clock::Timestamp, telemetry::metrics::host_name};

const POLICY: &str =
    "default-src 'none'; style-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

const TROUBLES_SHOWN: usize = 5;

pub fn routes() -> Router<Arc<Admin>> {
    Router::new()
        .route("/", get(overview::page))
        .route("/image", get(image::page))
        .route("/nodes", get(nodes::page))
        .route("/style.css", get(async || ([(CONTENT_TYPE, "text/css")], include_str!("page/style.css"))))
}

/// Wraps `content` in the common page layout. If `is_live`, the page reloads itself every two seconds.
fn frame(admin: &Admin, title: &str, is_live: bool, content: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if is_live { meta http-equiv="refresh" content="2"; }
                title { (title) " · soci-proxy" }
                link rel="stylesheet" href="style.css";
            }
            body {
                header {
                    nav { a.brand href="./" { "soci-proxy" } a href="./" { "Images" } a href="nodes" { "Nodes" } }
                    span.quiet { (env!("CARGO_PKG_VERSION")) " on " (host_name()) ", started " (ago(admin.started)) }
                }
                main {
                    @if admin.policy.decisions().lazy_stopped {
                        p.notice.bad {
                            strong { "New lazy starts are stopped" } " for the region. Existing mounts go on reading."
                        }
                    }
                    @for upstream in admin.upstreams.health().iter().take(TROUBLES_SHOWN) {
                        @if let Some(cause) = &upstream.cause {
                            p.notice.bad role="alert" {
                                strong { (upstream.name) ": " (upstream.state.name()) "." } " " (sentence(cause))
                            }
                        }
                    }
                    (content)
                }
                footer.quiet {
                    @if admin.store.has_bucket() {
                        "Images, starts, totals and nodes are the region's, and may be half a minute behind. Upstreams, builds, "
                        "tiers and maps are those of the replica " (host_name()) "."
                    } @else {
                        "Tiers and maps are counted since the proxy's start."
                    }
                }
            }
        }
    };
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    (headers, Html(page.into_string())).into_response()
}

fn sentence(cause: &str) -> String {
    let mut letters = cause.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn duration(milliseconds: u64) -> String {
    match milliseconds as f64 / 1000.0 {
        seconds @ ..100.0 => format!("{seconds:.1} s"),
        seconds @ ..600.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}

fn ago(at: Timestamp) -> String {
    seconds_ago(at.age().as_secs())
}

fn seconds_ago(seconds: u64) -> String {
    match seconds {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

fn class(mood: Mood) -> &'static str {
    match mood {
        Mood::Good => "good",
        Mood::Neutral => "neutral",
        Mood::Bad => "bad",
    }
}

fn figure(name: &str, value: &str, note: &str) -> Markup {
    html! { div.figure { span.quiet { (name) } strong { (value) } span.quiet { (note) } } }
}
