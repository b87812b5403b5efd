//! Prints the tables of `docs/capacity.md`, for the default figures or for your own.

mod model;

use clap::Parser;

fn main() {
    print!("{}", model::Inputs::parse());
}
