//! Reads a systemd unit from its files: its command and its environment.

use std::collections::{BTreeMap, HashMap};

use super::{files::Files, layout::UNIT_FOLDERS};
use crate::{base::net::Proxies, node::Error};

/// Its `DefaultEnvironment` goes to every unit, and is where a company's proxy is often set.
const MANAGER_CONFIG: &str = "/etc/systemd/system.conf";

pub struct Unit {
    start: String,
    pub environment: UnitEnvironment,
}

#[derive(Default)]
pub struct UnitEnvironment(pub HashMap<String, String>);

/// The path of the unit, if it exists, followed by the paths of its drop-ins in the order in which they apply.
pub fn unit_files(files: &Files, unit: &str) -> Vec<String> {
    let places = UNIT_FOLDERS.map(|folder| format!("{folder}/{unit}"));
    let own = places.iter().rev().find(|path| files.get(path).is_ok_and(|text| text.is_some()));
    own.cloned().into_iter().chain(drop_ins(files, &places)).collect()
}

fn drop_ins(files: &Files, places: &[String]) -> impl Iterator<Item = String> + use<> {
    let found =
        places.iter().flat_map(|place| files.list(&format!("{place}.d"))).filter(|path| path.ends_with(".conf"));
    BTreeMap::from_iter(found.map(|path| (path.rsplit('/').next().map(String::from), path))).into_values()
}

impl Unit {
    pub fn read(files: &Files, unit: &str) -> Result<Self, Error> {
        let (mut start, mut assigned, mut from_files) = (String::new(), Vec::new(), Vec::new());
        let manager = [MANAGER_CONFIG.to_owned()];
        for path in manager.iter().cloned().chain(drop_ins(files, &manager)).chain(unit_files(files, unit)) {
            let text = files.get(&path)?.unwrap_or_default().replace("\r\n", "\n").replace("\\\n", " ");
            for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
                match (key.trim(), value.trim()) {
                    ("ExecStart", command) => start = command.into(),
                    ("Environment" | "DefaultEnvironment", words) => {
                        assigned.extend(shlex::Shlex::new(words).map(|word| word.replace("%%", "%")));
                    }
                    ("EnvironmentFile", path) => {
                        let text = files.get(path.trim_start_matches('-'))?.unwrap_or_default();
                        from_files.extend(text.lines().map(|line| Vec::from_iter(shlex::Shlex::new(line)).join(" ")));
                    }
                    _ => {}
                }
            }
        }
        Ok(Self { start, environment: assigned.iter().chain(&from_files).map(String::as_str).collect() })
    }

    /// The line of `ExecStart`, as it is written.
    pub fn start_line(&self) -> &str {
        &self.start
    }

    /// The words of `ExecStart`, with its variables replaced.
    pub fn command(&self) -> Vec<String> {
        let variables = &self.environment.0;
        let expand = |word: String| match word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            Some(name) => variables.get(name).and_then(|words| shlex::split(words)).unwrap_or_default(),
            None => {
                vec![variables.iter().fold(word, |word, (name, value)| word.replace(&format!("${{{name}}}"), value))]
            }
        };
        shlex::Shlex::new(self.start.trim_start_matches(['-', '+', '!'])).flat_map(expand).collect()
    }
}

impl<'a> FromIterator<&'a str> for UnitEnvironment {
    /// Of two assignments to one name, the later holds.
    fn from_iter<I: IntoIterator<Item = &'a str>>(assignments: I) -> Self {
        let pairs = assignments.into_iter().filter_map(|own| own.split_once('='));
        Self(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
    }
}

impl UnitEnvironment {
    /// Looks a variable up in upper and then lower case, as Go does for proxies.
    pub fn get(&self, name: &str) -> Option<&str> {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| self.0.get(name).filter(|value| !value.is_empty()))
            .map(|value| &**value)
    }

    /// The forward proxy through which a Go program with these variables requests this URL.
    pub fn proxy_for(&self, url: &str) -> Option<String> {
        let proxies = Proxies::new(|name| self.get(name).map(String::from));
        let proxy = proxies.as_go(&url.parse().ok()?)?;
        Some(proxy.as_str().trim_end_matches('/').into())
    }
}
