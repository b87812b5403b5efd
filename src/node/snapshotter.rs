//! The SOCI snapshotter's config and environment, and how credentials reach it.

use serde_json::{Value, json};
use toml_edit::DocumentMut;

use super::{
    CONTAINERD_CONFIG, CONTAINERD_SOCKET, DOCKER_CONFIG, Error, KUBELET_CONFIGS, Notes, Plan, SNAPSHOTTER_CONFIG,
    SNAPSHOTTER_SOCKET, SNAPSHOTTER_UNIT, Target,
    containerd::DOWNLOADS,
    edit,
    files::Files,
    plan::{CA_FOLDER, Pull, Way},
    versions,
};
use crate::config::EcrHost;

pub const ECR_HELPER: &str = "docker-credential-ecr-login";
/// A credential program inherits the environment, and must reach instance metadata and pod identity itself.
const NOT_PROXIED: &str = "localhost,169.254.0.0/16,fd00:ec2::/32";
const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

pub fn configure(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    check_version(plan, files, notes)?;
    let containerd = files.document(CONTAINERD_CONFIG)?;
    let socket =
        edit::get(&containerd, &["grpc", "address"]).and_then(|address| address.as_str()).unwrap_or(CONTAINERD_SOCKET);
    files.edit_toml(SNAPSHOTTER_CONFIG, |config| settings(plan, config, socket))?;
    let environment: String = environment(plan).iter().map(|variable| format!("Environment={variable}\n")).collect();
    if !environment.is_empty() {
        files.put(
            &format!("/etc/systemd/system/{SNAPSHOTTER_UNIT}.d/soci-proxy.conf"),
            &format!("[Service]\n{environment}"),
        )?;
    }
    let order = format!("[Unit]\nWants={SNAPSHOTTER_UNIT}\nAfter={SNAPSHOTTER_UNIT}\n");
    files.put("/etc/systemd/system/containerd.service.d/soci-proxy.conf", &order)?;
    if plan.target == Target::Host {
        kubelet(files, notes)?;
        renewing_credentials(plan, files, notes)?;
    }
    Ok(())
}

fn check_version(plan: &Plan, files: &Files, notes: &mut Notes) -> Result<(), Error> {
    let version = versions::installed(files, versions::SNAPSHOTTER);
    if let Some(cause) = versions::cannot_forward(version).filter(|_| plan.way == Way::Forward) {
        return Err(format!("{cause}: upgrade it, or use --way dns or --pull containerd").into());
    }
    if let Some(cause) = versions::misreads(version).filter(|_| plan.pull == Pull::Lazy) {
        return Err(format!("{cause}: upgrade it, or use --pull parallel").into());
    }
    if plan.way == Way::Forward && files.is_blank() {
        notes.push(format!(
            "Check `{} --version` on a node: this way needs 0.15 or later. With 0.14, use --way dns.",
            versions::SNAPSHOTTER
        ));
    }
    Ok(())
}

fn settings(plan: &Plan, config: &mut DocumentMut, containerd: &str) -> Result<(), String> {
    let parallel = ["pull_modes", "parallel_pull_unpack"];
    if plan.pull == Pull::Lazy {
        edit::set(config, &["pull_modes", "soci_v1"], "enable", true)?;
        edit::set(config, &["pull_modes", "soci_v2"], "enable", true)?;
        edit::set(config, &["prefetch"], "enable", true)?;
        // Reads ride out five minutes. `[http]` stays brief, so that a new pull soon turns to the registry.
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
        // The snapshotter does not start otherwise.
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

fn environment(plan: &Plan) -> Vec<String> {
    let mut variables = Vec::new();
    if plan.way == Way::Forward {
        // Go would agree on HTTP/2 with a TLS proxy, and then refuse to send it http:// requests.
        variables.extend([
            format!("HTTP_PROXY={}", plan.proxy),
            format!("NO_PROXY={NOT_PROXIED}"),
            "GODEBUG=http2client=0".into(),
        ]);
    }
    variables.extend(plan.ca.as_ref().map(|_| format!("SSL_CERT_DIR={SYSTEM_CERTIFICATES}:{CA_FOLDER}")));
    variables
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

/// The `credHelpers` of a Docker config. An ECR password that came with a pull lasts 12 hours at most.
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
    // Naming a program that is missing would fail every pull.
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
