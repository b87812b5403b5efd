//! ECR's events, as EventBridge delivers them.

use serde_json::Value;

use crate::{
    config::EcrHost,
    oci::{RegistryName, Repository, Tag},
    soci,
};

#[derive(Debug, PartialEq)]
pub struct Push {
    /// The names by which its registry may be an upstream.
    pub registries: Vec<RegistryName>,
    pub repository: Repository,
    pub tag: Tag,
}

impl Push {
    /// `None` for an event that calls for nothing. What we push has no tag, a `-soci` tag, or that of a referrers list.
    pub fn parse(body: &str) -> Result<Option<Self>, &'static str> {
        let event: Value = serde_json::from_str(body).map_err(|_| "it is not JSON")?;
        let text = |pointer| event.pointer(pointer).and_then(Value::as_str);
        if text("/source") != Some("aws.ecr") {
            return Err("it is not an event of ECR");
        }
        let is_push = matches!(text("/detail/action-type"), Some("PUSH" | "REPLICATE"))
            && text("/detail/result") == Some("SUCCESS");
        let Some(tag) =
            text("/detail/image-tag").filter(|tag| is_push && !tag.is_empty() && !tag.starts_with("sha256-"))
        else {
            return Ok(None);
        };
        let names = EcrHost::names(text("/account").unwrap_or_default(), text("/region").unwrap_or_default());
        let push = Self {
            registries: names.iter().filter_map(|name| name.parse().ok()).collect(),
            repository: text("/detail/repository-name")
                .and_then(|name| name.parse().ok())
                .ok_or("it names no valid repository")?,
            tag: tag.parse().map_err(|_| "it names no valid tag")?,
        };
        match push.registries[..] {
            [] => Err("it names no valid account and region"),
            _ => Ok(soci::tag_behind(&push.tag).is_none().then_some(push)),
        }
    }
}
