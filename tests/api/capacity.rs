//! The capacity page holds what its program prints.

#[path = "../../loadtest/src/capacity/model.rs"]
mod model;

use clap::Parser;

#[test]
fn the_capacity_page_is_current() {
    let tables = model::Inputs::parse_from(["capacity"]).to_string();
    assert!(include_str!("../../docs/capacity.md").contains(&tables), "the page must have:\n{tables}");
}

#[test]
fn a_figure_that_is_no_rate_or_price_is_refused() {
    for wrong in ["--window=0", "--image=-1", "--nodes=0", "--nat-price=NaN", "--pull-rate=inf"] {
        assert!(model::Inputs::try_parse_from(["capacity", wrong]).is_err(), "{wrong}");
    }
}
