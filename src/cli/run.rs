//! The `run` command, which starts a container lazily on a host that has only containerd.

use anyhow::{Context, Result};

use crate::{node::ctr::Ctr, oci::ImageName};

#[derive(clap::Args)]
pub struct Arguments {
    /// A login for the image's registry. Without a password ctr asks for it, which keeps it out of the list of processes
    #[arg(long, value_name = "USER[:PASSWORD]")]
    login: Option<String>,
    /// The image, named as in a pod's spec
    image: ImageName,
    /// What to run in it [default: the image's own command]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub fn run(Arguments { login, image, command }: Arguments) -> Result<()> {
    let ctr = Ctr::find()?;
    match super::block_on(ctr.pull(&image, login.as_deref()))?? {
        true => eprintln!("{image} starts lazily, and the agent finishes its pull in the background."),
        false => {
            eprintln!("{image} is all local. If it has just been pulled in full, `soci-proxy doctor {image}` says why.")
        }
    }
    Err(ctr.run(&image, &command)).context("cannot run ctr")
}
