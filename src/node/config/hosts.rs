//! Writes containerd's `hosts.toml` for each registry, and `/etc/hosts`.

use toml_edit::{Array, Item, TableLike, Value};

use super::{
    edit,
    plan::{NodeWay, Plan},
};
use crate::{
    node::{
        Error, Notes,
        agent::USUAL_MIRROR,
        host::{
            files::Files,
            layout::{CA_FILE, folders_for},
            versions::ProgramVersion,
            way::Way,
        },
    },
    oci::RegistryName,
};

pub fn first_of(folders: &str) -> &str {
    folders.split(':').next().unwrap_or_default().trim_end_matches('/')
}

/// Puts our mirror first among a registry's hosts. `roots` is containerd's `config_path`.
pub fn configure(
    plan: &Plan,
    containerd: ProgramVersion,
    files: &mut Files,
    roots: &str,
    registry: &RegistryName,
) -> Result<(), Error> {
    if plan.way == NodeWay::Dns && plan.ca.is_none() && plan.agent.is_none() {
        return Ok(());
    }
    let mut folders = roots.split(':').flat_map(|root| folders_for(root, registry));
    let in_use = folders.find(|folder| !files.list_with_edits(folder).is_empty());
    // Only the first root is written to, since Docker reads the one that usually follows.
    let is_own =
        |folder: &&String| folders_for(first_of(roots), registry).contains(folder) && !folder.ends_with("/_default");
    let own = in_use.as_ref().filter(is_own).cloned().unwrap_or(format!("{}/{registry}", first_of(roots)));
    let path = format!("{own}/hosts.toml");
    // A new hosts.toml hides the folders that come after it, and any certificates in its own, so it inherits their settings.
    if let Some(folder) = in_use.filter(|_| files.get(&path).is_ok_and(|text| text.is_none())) {
        let inherited = format!("{folder}/hosts.toml");
        match files.get(&inherited)? {
            Some(text) => {
                let mut hosts = files.parse_toml(&inherited, &text)?;
                anchor_paths(hosts.as_table_mut(), &inherited);
                files.put(&path, &hosts.to_string())?;
            }
            None => carry_certificates(files, &folder, &path)?,
        }
    }
    files.edit_toml(&path, |hosts| {
        if plan.way == NodeWay::Dns && plan.ca.is_some() {
            let earlier = hosts.get("ca").and_then(Item::as_value).cloned();
            let mut trusted = earlier
                .iter()
                .flat_map(|ca| ca.as_array().map_or(vec![ca], |all| all.iter().collect()))
                .cloned()
                .collect::<Array>();
            trusted.push(CA_FILE);
            edit::set(hosts, &[], "ca", trusted)?;
        }
        let url = match (&plan.agent, plan.way) {
            (Some(_), _) => format!("http://{USUAL_MIRROR}"),
            (None, NodeWay::Forward) => plan.proxy.clone(),
            (None, NodeWay::Dns) => return Ok(()),
        };
        // Before 2.2, the capability `referrers` makes containerd drop the whole file.
        let mirror = ["host", &url];
        edit::set(hosts, &mirror, "capabilities", Array::from_iter(["pull", "resolve"]))?;
        if containerd >= (2, 0) && plan.agent.is_none() {
            edit::set(hosts, &mirror, "dial_timeout", "3s")?;
        }
        if plan.ca.is_some() && plan.agent.is_none() {
            edit::set(hosts, &mirror, "ca", CA_FILE)?;
        }
        edit::put_first(hosts, "host", &url);
        Ok(())
    })
}

/// Makes the certificates' paths absolute, so that they still hold in a copy of the file at `path`.
fn anchor_paths(table: &mut dyn TableLike, path: &str) {
    fn anchor(value: &mut Value, path: &str) {
        match value {
            Value::Array(values) => values.iter_mut().for_each(|value| anchor(value, path)),
            Value::String(named) if !named.value().is_empty() => *value = Way::beside(path, named.value()).into(),
            _ => {}
        }
    }
    for (key, item) in table.iter_mut() {
        match (key.get(), item) {
            ("ca" | "client", Item::Value(value)) => anchor(value, path),
            (_, item) => item.as_table_like_mut().into_iter().for_each(|table| anchor_paths(table, path)),
        }
    }
}

fn carry_certificates(files: &mut Files, folder: &str, path: &str) -> Result<(), Error> {
    let found = files.list(folder);
    let ca: Array = found.iter().filter(|path| path.ends_with(".crt")).collect();
    let pair = |cert: &String| Some(Array::from_iter([cert.clone(), format!("{}.key", cert.strip_suffix(".cert")?)]));
    let client: Array = found.iter().filter_map(pair).collect();
    files.edit_toml(path, |hosts| {
        [("ca", ca), ("client", client)]
            .into_iter()
            .filter(|(_, paths)| !paths.is_empty())
            .try_for_each(|(key, paths)| edit::set(hosts, &[], key, paths))
    })
}

pub fn point_names(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let names = plan.host_names().join(" ");
    match (plan.way, plan.address) {
        (NodeWay::Forward, _) => {}
        // The first line for a name wins.
        (NodeWay::Dns, Some(address)) => files.put(
            "/etc/hosts",
            &format!("{address} {names} # soci-proxy\n{}", files.get("/etc/hosts")?.unwrap_or_default()),
        )?,
        (NodeWay::Dns, None) => {
            notes.push(format!("In the nodes' DNS, but not the proxy's, point these names at {}: {names}", plan.proxy))
        }
    }
    Ok(())
}
