//! The page that lists nodes, with what their agents report.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use maud::{Markup, html};

use super::{Admin, frame, list};
use crate::ops::{Filter, NodeReport};

pub async fn page(State(admin): State<Arc<Admin>>, filter: Filter) -> Response {
    let filter = Filter { limit: list::A_PAGE, ..filter };
    let listing = admin.list_nodes(&filter).await;
    let content = html! { section {
        h2 { "Nodes" (list::search_form("nodes", &filter, "Name, address or finding")) }
        @match listing {
            Err(error) => p.notice.bad { "They cannot be listed: " (error) },
            Ok(listing) if listing.total == 0 && !filter.search.is_empty() => p.quiet { "No node matches this search." },
            Ok(listing) if listing.total == 0 => p.quiet { "No agent has reported in the last half hour." },
            Ok(listing) => {
                table.cards {
                    tr { th { "Node" } th { "Health" } th.number { "Layers" } th { "Unfinished images" } th { "Agent" } th { "Reported" } }
                    @for node in &listing.nodes { (row(node)) }
                }
                (list::pager("nodes", &filter, listing.total))
            },
        }
        p.quiet {
            "A node is listed if " code { "node-config" } " or the Helm chart has given it the agent. That reports "
            "each change, and at least every ten minutes. On a node, " code { "soci-proxy doctor" } " explains each finding."
        }
    } };
    frame(&admin, "Nodes", false, content)
}

fn row(NodeReport { status, address, reported_at }: &NodeReport) -> Markup {
    html! { tr {
        td.whole { (status.name) " " @if let Some(address) = address { code.quiet { (address) } } }
        td {
            @match status.health.as_str() {
                "" => span.quiet { "Not reported" },
                "ok" => span.tag.good { "ok" },
                code => span.tag.bad { (code) },
            }
            @for code in status.findings.iter().filter(|code| **code != status.health) { " " span.tag.past { (code) } }
        }
        td.number data-label="Layers" { (status.layers) }
        td data-label="Unfinished" {
            @for image in &status.unfinished { code { (image) } " " }
            @if status.unfinished.is_empty() { span.quiet { "None" } }
        }
        td.quiet data-label="Agent" { (status.version) }
        td.quiet.fixed { (reported_at) }
    } }
}
