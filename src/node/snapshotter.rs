//! Writes the SOCI snapshotter's config, and the kubelet and Docker settings that give it pull credentials.

use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item};

use super::{
    DOCKER_CONFIG, Error, KUBELET_CONFIGS, Notes, Plan, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET, Target,
    containerd::DOWNLOADS,
    edit,
    files::Files,
    host::Settings,
    plan::{Pull, Way},
    versions,
};
use crate::config::EcrHost;

pub const ECR_HELPER: &str = "docker-credential-ecr-login";

pub fn configure(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let containerd = Settings::of_containerd(files, (2, 0))?;
    files.edit_toml(SNAPSHOTTER_CONFIG, |config| settings(plan, config, containerd.grpc_address()))?;
    if plan.way == Way::Forward && files.is_blank() {
        notes.push(format!(
            "Check `{} --version` on a node: this way needs 0.15 or later. With 0.14, use --way dns.",
            versions::SNAPSHOTTER
        ));
    }
    if plan.target == Target::Host {
        kubelet(files, notes)?;
        renewing_credentials(plan, files, notes)?;
    }
    Ok(())
}

/// Refuses a plan that the installed snapshotter cannot carry out.
pub fn check_version(plan: &Plan, files: &Files) -> Result<(), Error> {
    let version = versions::installed(files, versions::SNAPSHOTTER).filter(|_| plan.uses_snapshotter());
    if let Some(cause) = versions::cannot_forward(version).filter(|_| plan.way == Way::Forward) {
        return Err(format!("{cause}: upgrade it, or use --way dns or --pull containerd").into());
    }
    if let Some(cause) = versions::misreads(version).filter(|_| plan.pull == Pull::Lazy) {
        return Err(format!("{cause}: upgrade it, or use --pull parallel").into());
    }
    Ok(())
}

/// Like `check_version`, but on a running host it also requires the snapshotter to be installed.
pub fn check_programs(plan: &Plan, files: &Files) -> Result<(), Error> {
    if files.is_this_host() && plan.uses_snapshotter() && files.program(versions::SNAPSHOTTER).is_none() {
        return Err("soci-snapshotter-grpc is not installed, and containerd could start nothing without it: \
                    install it, or use --pull containerd"
            .into());
    }
    check_version(plan, files)
}

fn settings(plan: &Plan, config: &mut DocumentMut, containerd: &str) -> Result<(), String> {
    let parallel = ["pull_modes", "parallel_pull_unpack"];
    if plan.pull == Pull::Lazy {
        edit::set(config, &["pull_modes", "soci_v1"], "enable", true)?;
        edit::set(config, &["pull_modes", "soci_v2"], "enable", true)?;
        edit::set(config, &["prefetch"], "enable", true)?;
        // A mount waits for its prefetch, which may be a model's weights. A layer that the snapshotter has resolved
        // and not yet mounted loses its prefetch once `resolve_result_entry` newer ones have come.
        for (key, least) in [("mount_timeout_sec", 600), ("resolve_result_entry", 512)] {
            let own = edit::get(config, &[key]).and_then(Item::as_integer);
            edit::set(config, &[], key, own.unwrap_or(0).max(least))?;
        }
        // Reads are retried for five minutes. `[http]` keeps its few retries, so that a new pull soon falls back to the
        // registry.
        for (key, value) in
            [("max_retries", 70), ("min_wait_msec", 100), ("max_wait_msec", 5000), ("fetching_timeout_sec", 900)]
        {
            edit::set(config, &["blob"], key, value)?;
        }
        // Ten spans a second: 25 s for each GiB of files.
        edit::set(config, &["background_fetch"], "disable", false)?;
        edit::set(config, &["background_fetch"], "fetch_period_msec", 100)?;
    }
    edit::set(config, &parallel, "enable", plan.pull == Pull::Parallel)?;
    if plan.parallel_fallback {
        edit::set(config, &parallel, "experimental_parallel_pull_as_fallback", true)?;
    }
    if plan.pull == Pull::Parallel || plan.parallel_fallback {
        edit::set(config, &parallel, "max_concurrent_downloads_per_image", DOWNLOADS)?;
        edit::set(config, &parallel, "concurrent_download_chunk_size", "16mb")?;
        edit::set(config, &parallel, "max_concurrent_unpacks_per_image", 12)?;
        // With parallel pulls, the snapshotter does not start unless it uses containerd's content store.
        edit::set(config, &["content_store"], "type", "containerd")?;
    }
    edit::set(config, &["content_store"], "containerd_address", containerd)?;
    edit::set(config, &["snapshotter"], "allow_invalid_mounts_on_restart", true)?;
    edit::set(config, &["cri_keychain"], "enable_keychain", true)?;
    edit::set(config, &["cri_keychain"], "image_service_path", containerd)?;
    // Naming the registry itself as a plain HTTP mirror is what sends every request to HTTP_PROXY.
    for registry in plan.registries.iter().filter(|_| plan.way == Way::Forward) {
        let mirror = edit::entry([("host", format!("http://{}", registry.host()).into()), ("insecure", true.into())]);
        edit::prepend(config, &["resolver", "host", registry.as_str()], "mirrors", mirror)?;
    }
    Ok(())
}

/// A pod's pull credentials reach the snapshotter only if the kubelet pulls through it.
fn kubelet(files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    const KEY: &str = "imageServiceEndpoint";
    let (endpoint, mut is_found) = (format!("unix://{SNAPSHOTTER_SOCKET}"), false);
    for path in KUBELET_CONFIGS {
        let Some(text) = files.get(path)? else { continue };
        let text = if text.trim_start().starts_with('{') {
            let mut config = files.parse_json(path, &text)?;
            config.insert(KEY.into(), json!(endpoint));
            format!("{:#}\n", Value::Object(config))
        } else {
            let others: String = text
                .lines()
                .filter(|line| !line.starts_with(&format!("{KEY}:")))
                .flat_map(|line| [line, "\n"])
                .collect();
            format!("{others}{KEY}: {endpoint}\n")
        };
        files.put(path, &text)?;
        is_found = true;
    }
    notes.extend((!is_found).then(|| format!("On a Kubernetes node, set the kubelet's {KEY} to {endpoint}.")));
    Ok(())
}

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

fn renewing_credentials(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let helpers = ecr_helpers(plan);
    if helpers.is_empty() {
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
