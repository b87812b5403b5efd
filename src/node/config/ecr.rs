//! Names ECR's credential helper in root's Docker config, which both snapshotters read.

use serde_json::{Value, json};

use super::plan::{NodeTarget, Plan};
use crate::{
    config::EcrHost,
    node::{
        Error, Notes,
        host::{files::Files, layout::DOCKER_CONFIG},
    },
};

const ECR_HELPER: &str = "docker-credential-ecr-login";

/// The `credHelpers` entries for a Docker config. ECR needs a helper, because the password that came with a pull
/// expires within 12 hours.
pub fn ecr_helpers(plan: &Plan) -> serde_json::Map<String, Value> {
    let is_private = |host: &&str| EcrHost::recognise(host).is_some_and(|host| host != EcrHost::Public);
    plan.registries
        .iter()
        .map(|name| name.as_str())
        .filter(is_private)
        .map(|name| (name.into(), json!("ecr-login")))
        .collect()
}

pub fn configure(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let helpers = ecr_helpers(plan);
    if helpers.is_empty() || plan.target != NodeTarget::Host {
        return Ok(());
    }
    // Every pull would fail if the config named a helper that is not installed.
    if files.program(ECR_HELPER).is_none() {
        notes.push(format!("ECR passwords are renewed only where {ECR_HELPER} is installed before --apply."));
        if !files.is_blank() {
            return Ok(());
        }
    }
    let mut config = files.parse_json(DOCKER_CONFIG, &files.get(DOCKER_CONFIG)?.unwrap_or("{}".into()))?;
    let theirs = config.get("credHelpers").and_then(Value::as_object).cloned().unwrap_or_default();
    config.insert("credHelpers".into(), helpers.into_iter().chain(theirs).collect());
    files.put(DOCKER_CONFIG, &format!("{:#}\n", Value::Object(config)))
}
