//! The `check-config` command, which validates and prints the settings that `serve` would use.

use std::io::{self, Write};

use anyhow::Result;

use super::serve::Arguments;
use crate::{api::listener::tls::Tls, upstream::Upstreams};

/// Also loads the certificates and keys, but makes no connection and does not touch the cache folder.
pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.load()?;
    super::block_on(async {
        Upstreams::new(&config.upstreams).await?;
        anyhow::Ok(config.tls.as_ref().map(Tls::load).transpose()?)
    })??;
    Ok(write!(io::stdout(), "{config}")?)
}
