//! Checks the stock snapshotter's pull modes and other settings, and where it looks for an index.

use toml::Value;

use super::{Findings, Severity};
use crate::{
    node::host::{
        Host,
        layout::{CONTAINERD_SOCKET, SNAPSHOTTER_CONFIG},
        services::Service,
        unit::UnitEnvironment,
        versions,
        way::{Way, is_exposed},
    },
    oci::RegistryName,
};

pub fn check(host: &Host, is_v2: bool, findings: &mut Findings) {
    let (config, set) = (&host.snapshotter, |setting: &str| format!("Set {setting} in {SNAPSHOTTER_CONFIG}."));
    let is_on = |mode, default| config.flag(&["pull_modes", mode], "enable").unwrap_or(default);
    if is_on("parallel_pull_unpack", false) {
        findings.problem(
            "parallel-pull",
            "Parallel-pull mode is on, and it downloads every layer.",
            set("[pull_modes.parallel_pull_unpack] enable = false"),
        );
    }
    match (is_on("soci_v1", false), is_v2, is_on("soci_v2", true)) {
        (false, false, _) => findings.problem(
            "v1-off",
            "SOCI v1 is off, so only a -soci tag can be lazy.",
            set("[pull_modes.soci_v1] enable = true"),
        ),
        (false, true, false) => {
            findings.problem("v2-off", "SOCI v2 is off.", set("[pull_modes.soci_v2] enable = true"))
        }
        _ => {}
    }
    if let Some(cause) = versions::misreads(host.snapshotter_version) {
        findings.warning("old-snapshotter", format!("Containers may get I/O errors: {cause}."), "Upgrade it.");
    }
    if config.flag(&["snapshotter"], "allow_invalid_mounts_on_restart") != Some(true) {
        findings.warning(
            "restart-needs-proxy",
            "The snapshotter cannot restart while the proxy is down.",
            set("[snapshotter] allow_invalid_mounts_on_restart = true"),
        );
    }
    if config.flag(&["prefetch"], "enable") != Some(true) {
        findings.warning(
            "prefetch-off",
            "Containers start without the prefetch that the proxy has learned.",
            set("[prefetch] enable = true"),
        );
    }
    if config.number(&["blob"], "max_retries").or(config.number(&["http"], "MaxRetries")).unwrap_or(8) < 12 {
        findings.warning(
            "few-retries",
            "An outage of under a minute gives containers I/O errors.",
            set("[blob] max_retries = 70 and max_wait_msec = 5000"),
        );
    }
    let socket = host.containerd_socket();
    if config.text(&["content_store"], "containerd_address").unwrap_or(CONTAINERD_SOCKET).trim_start_matches("unix://")
        != socket
    {
        findings.warning(
            "containerd-address",
            "Each layer without an index stalls for 10 s.",
            set(&format!("[content_store] containerd_address = {socket:?}")),
        );
    }
}

/// Returns the route by which the snapshotter looks for an index, if that route reaches the proxy. The snapshotter
/// never asks a mirror for an index.
pub async fn way(
    host: &Host,
    registry: &RegistryName,
    containerd_has_mirror: bool,
    findings: &mut Findings,
) -> Option<Way> {
    let mirrors = host
        .snapshotter
        .get(&["resolver", "host", registry.as_str()], "mirrors")
        .and_then(Value::as_array)
        .cloned()
        .unwrap_or_default();
    let url = Way::usual_url(registry, mirrors.iter().any(|mirror| mirror.get("insecure") == Some(&true.into())));
    let variables = host.environment_of(Service::Snapshotter);
    let variables =
        variables.map_err(|error| findings.add(Severity::Unknown, "unreadable", error, "Run this as root.")).ok()?;
    let folders = variables.get("SSL_CERT_DIR").unwrap_or_default().split(':').filter(|folder| !folder.is_empty());
    let trusted =
        folders.flat_map(|folder| host.files.list(folder)).chain(variables.get("SSL_CERT_FILE").map(String::from));
    let way = Way {
        registry: registry.clone(),
        proxy: variables.proxy_for(&url),
        url,
        trusted: Way::trusting(&host.files, trusted),
        tls_name: None,
    };
    let (is_forward, apply) = (
        way.proxy.is_some() && way.url.starts_with("http:"),
        "Run `soci-proxy node-config --apply` with this --registry.",
    );
    if let Some(cause) = versions::cannot_forward(host.snapshotter_version).filter(|_| is_forward) {
        let fix = "Upgrade it, or run `soci-proxy node-config --apply --way dns`.";
        findings.problem("old-snapshotter", format!("The proxy is never asked for an index: {cause}."), fix);
        return None;
    }
    match way.leads_to_proxy().await {
        Ok(true) => {
            check_forwarding(&variables, &way, mirrors.first().filter(|_| is_forward), findings);
            return Some(way);
        }
        _ if !is_forward && (containerd_has_mirror || !mirrors.is_empty()) => {
            let message = format!(
                "The proxy is at most a mirror. The snapshotter ignores mirrors and looks for an index at {}.",
                way.url
            );
            findings.problem("mirror-only", message, format!("{apply} It sets the snapshotter's HTTP_PROXY."));
        }
        Ok(false) => findings.problem(
            "not-proxied",
            format!("The snapshotter's requests for {registry} do not reach the proxy."),
            apply,
        ),
        Err(error) => findings.unreachable(
            "The snapshotter",
            &way,
            &error,
            "Put its CA in the snapshotter's SSL_CERT_DIR, as node-config does with --ca-cert.",
        ),
    }
    None
}

fn check_forwarding(variables: &UnitEnvironment, way: &Way, first_mirror: Option<&Value>, findings: &mut Findings) {
    let (Some(proxy), Some(mirror)) = (&way.proxy, first_mirror.and_then(|mirror| mirror.get("host")?.as_str())) else {
        return;
    };
    let mirror = url::Url::parse(mirror).ok();
    if mirror.is_none_or(|mirror| mirror.path() == "/" && mirror.authority().parse().ok() != Some(way.registry.clone()))
    {
        let fix = format!("Set host = \"{}\" in its first mirror in {SNAPSHOTTER_CONFIG}.", way.url);
        findings.problem(
            "mirror-host",
            "The snapshotter's mirror does not name the registry, so the proxy cannot tell where the spans come from.",
            fix,
        );
    }
    if proxy.parse().is_ok_and(|proxy| is_exposed(&proxy)) {
        findings.plain_http();
    } else if !proxy.starts_with("http://")
        && !variables.get("GODEBUG").is_some_and(|settings| settings.contains("http2client=0"))
    {
        let fix = format!("Add Environment=GODEBUG=http2client=0 to {}.", Service::Snapshotter.unit());
        findings.problem(
            "http2",
            "The snapshotter would negotiate HTTP/2 with the proxy, and then fail to use it as a forward proxy.",
            fix,
        );
    }
}
