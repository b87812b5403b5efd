//! Writes the stock SOCI snapshotter's config and unit, and the kubelet's setting that gives it pull credentials.

use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item};

use super::{
    edit,
    full_pulls::{DOWNLOADS, UNPACKS},
    plan::{NodeTarget, NodeWay, Plan, PullMode},
    units::is_plain,
};
use crate::{
    node::{
        Error, Notes,
        host::{
            Host, SOCI,
            files::Files,
            installation::Installation,
            layout::{CA_FOLDER, KUBELET_CONFIGS, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET, SNAPSHOTTER_STATE, UNITS},
            processes::flag_in,
            services::Service,
            unit::{Unit, UnitEnvironment},
            versions,
        },
    },
    oci::RegistryName,
};

pub const STOCK_STAYS: &str = "This node is set up with the stock SOCI snapshotter, and is left as it is. \
    To move it to the agent, replace it, or drain it and run `soci-proxy node-config --remove` first.";

/// These join the entries of `NO_PROXY`. A credential helper inherits the snapshotter's environment, and must reach the instance
/// metadata and pod identity services directly.
const NOT_PROXIED: &str = "localhost,169.254.0.0/16,fd00:ec2::/32";
const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// Whether `node-config` or its user data has set the stock snapshotter up.
pub fn is_stock_set_up(files: &Files) -> bool {
    files.exists(&drop_in(files))
}

fn drop_in(files: &Files) -> String {
    format!("{UNITS}/{}.d/soci-proxy.conf", Installation::of(files).unit)
}

pub fn configure(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let host = Host::with_containerd(files.clone(), (2, 0))?;
    files.edit_toml(SNAPSHOTTER_CONFIG, |config| settings(plan, config, host.containerd_socket()))?;
    if plan.way == NodeWay::Forward && files.is_blank() {
        notes.push(format!(
            "Check `{} --version` on a node: this way needs 0.15 or later. With 0.14, use --way dns.",
            versions::SNAPSHOTTER
        ));
    }
    if plan.target == NodeTarget::Host {
        kubelet(files, notes)?;
    }
    units(plan, &host, files)
}

/// Refuses a plan that the installed snapshotter cannot carry out.
pub fn check_version(plan: &Plan, files: &Files) -> Result<(), Error> {
    let version = versions::installed(files, versions::SNAPSHOTTER).filter(|_| plan.snapshotter() == Some(SOCI));
    if let Some(cause) = versions::cannot_forward(version).filter(|_| plan.way == NodeWay::Forward) {
        return Err(format!("{cause}: upgrade it, or use --way dns or --pull containerd").into());
    }
    if let Some(cause) = versions::misreads(version).filter(|_| plan.pull == PullMode::Lazy) {
        return Err(format!("{cause}: upgrade it, or use --pull parallel").into());
    }
    Ok(())
}

/// Like `check_version`, but on a running host it also requires what the snapshotter needs in order to run.
pub fn check_programs(plan: &Plan, files: &Files) -> Result<(), Error> {
    if plan.agent.is_some() && files.is_this_host() && !std::path::Path::new("/dev/fuse").exists() {
        return Err(
            "this host has no /dev/fuse, which the agent needs: load the module fuse, or use --pull containerd".into(),
        );
    }
    if files.is_this_host() && plan.snapshotter() == Some(SOCI) && files.program(versions::SNAPSHOTTER).is_none() {
        return Err("soci-snapshotter-grpc is not installed, and containerd could start nothing without it: \
                    install it, or use --pull containerd"
            .into());
    }
    check_version(plan, files)
}

fn settings(plan: &Plan, config: &mut DocumentMut, containerd: &str) -> Result<(), String> {
    let parallel = ["pull_modes", "parallel_pull_unpack"];
    if plan.pull == PullMode::Lazy {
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
    edit::set(config, &parallel, "enable", plan.pull == PullMode::Parallel)?;
    if plan.parallel_fallback {
        edit::set(config, &parallel, "experimental_parallel_pull_as_fallback", true)?;
    }
    if plan.pull == PullMode::Parallel || plan.parallel_fallback {
        edit::set(config, &parallel, "max_concurrent_downloads_per_image", DOWNLOADS)?;
        edit::set(config, &parallel, "concurrent_download_chunk_size", "16mb")?;
        edit::set(config, &parallel, "max_concurrent_unpacks_per_image", UNPACKS)?;
        // With parallel pulls, the snapshotter does not start unless it uses containerd's content store.
        edit::set(config, &["content_store"], "type", "containerd")?;
    }
    edit::set(config, &["content_store"], "containerd_address", containerd)?;
    edit::set(config, &["snapshotter"], "allow_invalid_mounts_on_restart", true)?;
    edit::set(config, &["cri_keychain"], "enable_keychain", true)?;
    edit::set(config, &["cri_keychain"], "image_service_path", containerd)?;
    // Naming the registry itself as a plain HTTP mirror is what sends every request to HTTP_PROXY.
    for registry in plan.registries.iter().filter(|_| plan.way == NodeWay::Forward) {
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

/// The unit is not enabled: a drop-in for containerd starts it.
fn units(plan: &Plan, host: &Host, files: &mut Files) -> Result<(), Error> {
    let (snapshotter, data) = (Service::Snapshotter.unit(), host.data_of(SOCI).0.display().to_string());
    let theirs = Unit::read(files, snapshotter)?;
    let is_moved = data != SNAPSHOTTER_STATE && flag_in(&theirs.command(), "root").is_none();
    if is_moved && !is_plain(&data) {
        return Err(
            format!("the snapshotter's data belongs in {data:?}, which a unit cannot name without quotes").into()
        );
    }
    let (root, variables) =
        (if is_moved { format!(" --root {data}") } else { String::new() }, environment(plan, &theirs.environment)?);
    let mut settings: String = variables.iter().map(|variable| format!("Environment={variable}\n")).collect();
    match files.program(versions::SNAPSHOTTER) {
        Some(path) if theirs.start_line().is_empty() => {
            let unit = format!(
                "[Unit]\nDescription=The SOCI snapshotter\nAfter=network.target\n\n\
                 [Service]\nType=notify\nExecStart={path} --address fd://{root}\nRestart=always\n"
            );
            files.put(&format!("{UNITS}/{snapshotter}"), &unit)?;
        }
        _ if is_moved && !theirs.start_line().is_empty() => {
            settings += &format!("ExecStart=\nExecStart={}{root}\n", theirs.start_line())
        }
        _ => {}
    }
    if is_moved {
        settings += &format!("[Unit]\nRequiresMountsFor={data}\n");
    }
    if !settings.is_empty() {
        files.put(&format!("{UNITS}/{snapshotter}.d/soci-proxy.conf"), &format!("[Service]\n{settings}"))?;
    }
    files.put(&drop_in(files), &format!("[Unit]\nWants={snapshotter}\nAfter={snapshotter}\n"))
}

/// Our variables, with the entries that the snapshotter has in them now.
fn environment(plan: &Plan, theirs: &UnitEnvironment) -> Result<Vec<String>, Error> {
    let mut variables = Vec::new();
    if plan.way == NodeWay::Forward {
        let (mut exempt, hides) = (vec![NOT_PROXIED], |entry: &str, registry: &&RegistryName| {
            let only = UnitEnvironment::from_iter([&*format!("NO_PROXY={entry}"), "HTTP_PROXY=any"]);
            only.proxy_for(&format!("http://{}", registry.host())).is_none()
        });
        for entry in theirs.get("NO_PROXY").unwrap_or_default().split(',').map(str::trim).filter(|own| !own.is_empty())
        {
            match plan.registries.iter().find(|registry| hides(entry, registry) && !hides("", registry)) {
                Some(registry) if theirs.get("HTTPS_PROXY").is_some() => {
                    return Err(format!(
                        "NO_PROXY has {entry:?}, with which the stock snapshotter would bypass the proxy for {registry}, and \
                         without which it would take the company's: use the agent, or --way dns"
                    )
                    .into());
                }
                Some(_) => {}
                None => exempt.push(entry),
            }
        }
        // Without the GODEBUG setting, Go would negotiate HTTP/2 with a TLS proxy, and then refuse to send it http://
        // requests.
        let debug = Vec::from_iter(theirs.get("GODEBUG").into_iter().chain(["http2client=0"])).join(",");
        variables.extend([
            format!("HTTP_PROXY={}", plan.proxy),
            format!("NO_PROXY={}", exempt.join(",")),
            format!("GODEBUG={debug}"),
        ]);
    }
    let trusted = theirs.get("SSL_CERT_DIR").unwrap_or(SYSTEM_CERTIFICATES);
    variables.extend(plan.ca.as_ref().map(|_| format!("SSL_CERT_DIR={trusted}:{CA_FOLDER}")));
    let quote = |own: String| if own.contains([' ', '"', '\'', '\\']) { json!(own).to_string() } else { own };
    Ok(variables.into_iter().map(|own| quote(own).replace('%', "%%")).collect())
}
