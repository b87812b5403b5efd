use std::io::{self, Write};

use anyhow::Result;

use super::serve::Arguments;
use crate::{http::tls::Tls, upstream::Upstreams};

/// Reads the certificates and keys too, but dials nothing and leaves the cache folder alone.
pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.load()?;
    super::block_on(async {
        Upstreams::new(&config.upstreams).await?;
        anyhow::Ok(config.tls.as_ref().map(Tls::load).transpose()?)
    })??;
    Ok(write!(io::stdout(), "{config}")?)
}
