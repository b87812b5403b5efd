//! The region's totals, as figures and by day.

use maud::{Markup, html};

use super::{duration, figure, size};
use crate::{
    api::admin::api::DAYS,
    starts::timing::{Day, Totals},
};

fn mean(sum: u64, count: u64) -> String {
    sum.checked_div(count).map_or("No time yet".into(), duration)
}

fn waiting_saved(totals: &Totals) -> String {
    let Totals { estimated_full_ms: full, lazy_ms: lazy, .. } = *totals;
    format!("{}{}", if lazy > full { "−" } else { "" }, duration(full.abs_diff(lazy)))
}

fn saved(totals: &Totals) -> String {
    size(totals.saved_bytes().max(0).unsigned_abs())
}

pub fn figures(days: &[Day]) -> Markup {
    let all: Totals = days.iter().map(|day| day.totals).sum();
    let full = format!("on average; in full, an estimated {}", mean(all.estimated_full_ms, all.lazy_timed));
    let full = if all.lazy_timed > 0 { &full } else { "A start is timed once it is over" };
    let bytes = format!("{} sent to nodes, {} fetched", size(all.sent_bytes), size(all.upstream_bytes));
    html! { section.figures {
        (figure("Lazy starts", &all.lazy_starts.to_string(), &format!("and {} in full, in {DAYS} days", all.full_pulls)))
        (figure("A lazy start takes", &mean(all.lazy_ms, all.lazy_timed), full))
        (figure("Waiting saved", &waiting_saved(&all), "an estimate, against full pulls"))
        (figure("Saved upstream", &saved(&all), &bytes))
    } }
}

pub fn by_day(days: &[Day]) -> Markup {
    html! { section {
        h2 { "By day, in UTC" }
        table.cards {
            @let names = ["Lazy", "Full", "Waiting saved", "Sent", "Redirected", "Fetched", "Saved upstream"];
            tr { th { "Day" } @for name in names { th.number { (name) } } }
            @for Day { date, totals } in days {
                @let cells = [
                    totals.lazy_starts.to_string(), totals.full_pulls.to_string(), waiting_saved(totals), size(totals.sent_bytes),
                    size(totals.redirected_bytes), size(totals.upstream_bytes), saved(totals),
                ];
                tr {
                    td.whole { (date) } @for (name, cell) in names.iter().zip(cells) { td.number data-label=(name) { (cell) } }
                }
            }
        }
        p.quiet {
            "“Saved upstream” is the layer bytes that were really sent to nodes, less all that was fetched from upstreams. Indexes "
            "and redirected bytes save nothing. “Waiting saved” is an estimate: for each lazy start, the time to pull the layers "
            "that its node lacked, less the time that the start took. It assumes that a node downloads and unpacks 42 MB/s, "
            "or less if the repository's downloads have been slower."
        }
    } }
}
