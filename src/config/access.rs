//! The settings that say who may pull: access modes, address ranges and named clients.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_with::{As, DeserializeFromStr, DisplayFromStr, SerializeDisplay};

use super::{Mistake, Secret, pattern::RepositoryPattern, value::one_of};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, DeserializeFromStr, SerializeDisplay, strum::Display, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum AccessMode {
    #[default]
    Open,
    Passthrough,
    Clients,
}

impl FromStr for AccessMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text)
    }
}

/// What the listeners do with a client that speaks plain HTTP.
#[derive(Clone, Copy, Debug, PartialEq, DeserializeFromStr, SerializeDisplay, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum PlainHttp {
    Never,
    /// It may pull what needs no credentials, and is never asked for any.
    Anonymous,
    Always,
}

impl FromStr for PlainHttp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, DeserializeFromStr, Serialize)]
pub struct Network(#[serde(with = "As::<DisplayFromStr>")] IpNet);

impl Network {
    pub fn any_holds(networks: &[Self], address: IpAddr) -> bool {
        networks.iter().any(|network| network.0.contains(&address.to_canonical()))
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        network.map(Self).map_err(|_| format!("{text:?} is not an address or a range, such as 10.0.0.0/8"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConfig {
    /// The client's name, which is also the user name that it logs in with.
    pub name: String,
    /// A bcrypt hash of the client's password.
    #[serde(serialize_with = "super::show::hidden")]
    pub password_hash: Option<String>,
    pub token: Option<Secret>,
    /// The common name, or a DNS or URI name, in the client's TLS certificate.
    pub certificate: Option<String>,
    pub repositories: Vec<RepositoryPattern>,
}

impl ClientConfig {
    pub(super) fn check(&self) -> Result<(), Mistake> {
        let is_plain =
            !self.name.is_empty() && !self.name.contains(|c: char| c == ':' || c.is_whitespace() || c.is_control());
        Mistake::unless(is_plain, "name", "a client's name must not be empty or contain a space or colon")?;
        let is_known = self.password_hash.is_some() || self.token.is_some() || self.certificate.is_some();
        Mistake::unless(is_known, "name", "the client needs a password_hash, a token or a certificate")?;
        let is_bcrypt = self.password_hash.as_ref().is_none_or(|hash| hash.parse::<bcrypt::HashParts>().is_ok());
        Mistake::unless(is_bcrypt, "password_hash", "expected a bcrypt hash, as `soci-proxy hash-password` prints")
    }
}
