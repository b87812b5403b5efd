//! The table of images, and the search form and page links that it shares with the table of nodes.

use maud::{Markup, html};

use super::{ago, size};
use crate::ops::{Filter, ImageState, Row};

pub const A_PAGE: usize = 50;

fn query(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

pub fn search_form(action: &str, filter: &Filter, hint: &str) -> Markup {
    html! { form action=(action) role="search" {
        input type="search" name="search" value=(filter.search) placeholder=(hint) aria-label=(hint);
        button { "Search" }
    } }
}

pub fn pager(path: &str, Filter { search, offset, limit, .. }: &Filter, total: usize) -> Markup {
    let link = |offset: usize| format!("{path}?{}", query(&[("search", search), ("offset", &offset.to_string())]));
    let end = offset.saturating_add(*limit).min(total);
    html! { p.pager {
        span.quiet { @if end > *offset { (offset + 1) " to " (end) " of " (total) } }
        @if *offset > 0 { a rel="prev" href=(link(offset.min(&total).saturating_sub(*limit))) { "Previous" } }
        @if end < total { a rel="next" href=(link(end)) { "Next" } }
    } }
}

/// The image's tags, with those that have moved on struck out.
pub fn tags(row: &Row) -> Markup {
    html! { @for tag in row.tags.iter().rev() {
        " " @if row.current_tags.contains(tag) {
            span.tag.neutral title="The tag points to this image" { (tag) }
        } @else {
            s.tag.past title="The tag has moved, or has not been checked for a long time" { (tag) }
        }
    } }
}

pub fn state(row: &Row) -> Markup {
    let mood = match row.state {
        ImageState::Ready => "good",
        ImageState::Building => "neutral",
        ImageState::NoIndex => "past",
        ImageState::Failed | ImageState::Denied => "bad",
    };
    html! { span.tag.(mood) { (row.state) } @if row.pinned { " " span.tag.good { "pinned" } } }
}

pub fn images(rows: &[Row]) -> Markup {
    html! { table.cards {
        tr { th { "Image" } th { "State" } th.number { "Size" } th { "Starts" } th { "Last lazy read" } }
        @for row in rows {
            @let (name, digest) = row.image.split_once('@').unwrap_or_default();
            tr {
                td.whole {
                    a href={ "image?" (query(&[("name", &row.image)])) } { (name) } (tags(row))
                    div.quiet {
                        code { (digest.get(7..19).unwrap_or_default()) } " " (row.platform.as_deref().unwrap_or_default())
                    }
                    @if let Some(failure) = &row.failure { div.quiet.capital { (failure) } }
                }
                td.fixed { (state(row)) }
                td.number { (size(row.size)) }
                td.fixed {
                    @if row.starts.lazy > 0 { span.tag.good { (row.starts.lazy) " lazy" } " " }
                    @if row.starts.full > 0 { span.tag.bad { (row.starts.full) " full" } }
                    @if row.starts.lazy + row.starts.full == 0 { span.quiet { "No starts" } }
                }
                td.quiet.fixed data-label="Last lazy read:" { (row.read_at.map_or("never".into(), ago)) }
            }
        }
    } }
}
