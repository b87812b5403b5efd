//! The `node-test` command, which the pod of `helm test` runs.

use anyhow::Result;

use crate::{node::daemonset, oci::ImageName};

#[derive(clap::Args)]
pub struct Arguments {
    image: ImageName,
    /// Say whether the pod with this UID has started the image lazily. Without it, the image is removed from the node
    #[arg(long, value_name = "UID")]
    judge: Option<String>,
}

pub fn run(Arguments { image, judge }: &Arguments) -> Result<()> {
    match judge {
        Some(pod) => println!("{}", super::block_on(daemonset::judge(pod, image))??),
        None => super::block_on(daemonset::forget_image(image))??,
    }
    Ok(())
}
