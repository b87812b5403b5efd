//! The `doctor` command, which reports whether an image would start lazily on this node.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use crate::{node::doctor, oci::ImageName};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if the image would start lazily, 1 if not, 2 if the checks cannot tell.")]
pub struct Arguments {
    /// The image to check, named as in a pod's spec
    image: ImageName,
    /// The pull credentials that a pod would have [default: root's Docker config, or AWS's for ECR]
    #[arg(long, env = "SOCI_PROXY_LOGIN", value_name = "USER:PASSWORD", hide_env_values = true)]
    login: Option<String>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Read the node's files from under this folder
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

pub fn run(Arguments { image, login, json, root }: &Arguments) -> anyhow::Result<ExitCode> {
    let report = super::block_on(doctor::examine(image, login.as_deref(), root))?;
    let text = if *json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::from(report.lazy.map_or(2, |lazy| u8::from(!lazy))))
}
