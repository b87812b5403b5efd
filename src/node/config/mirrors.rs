//! Moves the mirrors and the TLS settings in containerd's config to `hosts.toml` files. containerd starts without CRI if it
//! has both those and a `config_path`.

use std::collections::BTreeSet;

use toml::Value;
use toml_edit::{Array, DocumentMut};
use url::Url;

use super::edit;
use crate::{
    node::{
        Error,
        host::{Host, files::Files, layout::CriTables, way::Way},
    },
    oci::RegistryName,
};

/// The registries whose entry in `configs` has TLS settings. containerd 2 ignores those.
fn with_tls(host: &Host) -> impl Iterator<Item = &String> {
    let configs =
        host.containerd.entries(&CriTables::of(3).registry, "configs").filter(|_| host.containerd_version < (2, 0));
    configs.into_iter().flatten().filter(|(_, settings)| settings.get("tls").is_some()).map(|(name, _)| name)
}

/// The registries, or `*`, that have settings in the config itself.
pub fn named_in(host: &Host) -> BTreeSet<&String> {
    let mirrors = host.containerd.entries(&CriTables::of(3).registry, "mirrors");
    mirrors.into_iter().flat_map(|mirrors| mirrors.keys()).chain(with_tls(host)).collect()
}

/// Writes a `hosts.toml` under `root` for each of them, with the hosts that `host` uses now, in their order.
pub fn write_hosts(host: &Host, files: &mut Files, root: &str) -> Result<(), Error> {
    let (registry, config) = (CriTables::of(3).registry, &host.containerd);
    for name in named_in(host) {
        let wrong =
            |cause: &str| host.files.wrong(&host.installation.config, None, format!("the mirrors of {name:?} {cause}"));
        let folder = match name.parse::<RegistryName>() {
            _ if name == "*" => "_default",
            Ok(_) => name,
            Err(_) => return Err(wrong("are for no registry's name: correct or remove them")),
        };
        let mirror = [name, "*"].into_iter().find_map(|own| config.entries(&registry, "mirrors")?.get(own));
        let endpoints =
            mirror.and_then(|own| own.get("endpoint")?.as_array()).into_iter().flatten().filter_map(Value::as_str);
        let mut hosts = DocumentMut::new();
        let describe = |hosts: &mut DocumentMut| {
            set_tls(host, name, hosts, &[])?;
            for endpoint in endpoints.filter(|endpoint| !endpoint.is_empty()) {
                let usual =
                    endpoint.split('/').next().and_then(|own| own.parse().ok()).map(|own| Way::usual_url(&own, false));
                let scheme = if usual.is_some_and(|url| url.starts_with("http:")) { "http" } else { "https" };
                let url = if endpoint.contains("://") { endpoint.into() } else { format!("{scheme}://{endpoint}") };
                let (parsed, place) =
                    (Url::parse(&url).map_err(|_| "have an endpoint that is no URL")?, ["host", &url]);
                edit::set(hosts, &place, "capabilities", Array::from_iter(["pull", "resolve"]))?;
                // Here a path is used as it is, while `hosts.toml` would add `/v2` to it.
                if parsed.path() != "/" {
                    edit::set(hosts, &place, "override_path", true)?;
                }
                let authority = url.split('/').nth(2).unwrap_or_default();
                set_tls(host, authority, hosts, &place)?;
                // The registry's usual address is not tried if an endpoint has its name.
                if authority == name && parsed.path() == "/" {
                    edit::set(hosts, &[], "server", &url)?;
                }
            }
            Ok::<_, String>(())
        };
        describe(&mut hosts).map_err(|cause| wrong(&cause))?;
        files.put(&format!("{root}/{folder}/hosts.toml"), hosts.to_string().trim_start())?;
    }
    Ok(())
}

fn set_tls(host: &Host, authority: &str, hosts: &mut DocumentMut, place: &[&str]) -> Result<(), String> {
    if with_tls(host).all(|name| name != authority) {
        return Ok(());
    }
    let tls = [&CriTables::of(3).registry[..], &["configs", authority, "tls"]].concat();
    let [ca, cert, key] = ["ca_file", "cert_file", "key_file"].map(|key| host.containerd.text(&tls, key));
    ca.map(|ca| edit::set(hosts, place, "ca", ca)).transpose()?;
    let pair = cert.zip(key).map(|pair| Array::from_iter([Array::from_iter(<[_; 2]>::from(pair))]));
    pair.map(|pair| edit::set(hosts, place, "client", pair)).transpose()?;
    let skips = host.containerd.flag(&tls, "insecure_skip_verify").filter(|&skips| skips);
    skips.map(|_| edit::set(hosts, place, "skip_verify", true)).transpose().map(drop)
}

/// Takes out of one file what [`write_hosts`] has moved. The registries' passwords stay.
pub fn remove(config: &mut DocumentMut) {
    for tables in [2, 3].map(CriTables::of) {
        let Some(registry) = edit::existing(config, &tables.registry) else { continue };
        registry.remove("mirrors");
        let configs = registry.get_mut("configs").and_then(|configs| configs.as_table_like_mut());
        for (_, settings) in configs.into_iter().flat_map(|configs| configs.iter_mut()) {
            settings.as_table_like_mut().map(|settings| settings.remove("tls"));
        }
    }
}
