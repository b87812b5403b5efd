//! Parses ECR push events in the form in which EventBridge delivers them.

use serde_json::Value;

use crate::{
    ecr::EcrHost,
    oci::{RegistryName, Repository, Tag},
    soci,
};

#[derive(Debug, PartialEq)]
pub struct PushEvent {
    /// Every host name of the registry that received the push. An upstream may be configured under any of them.
    pub registries: Vec<RegistryName>,
    pub repository: Repository,
    pub tag: Tag,
}

impl PushEvent {
    /// Returns `None` for an event that needs no action. That includes the proxy's own pushes, which have no tag, a
    /// `-soci` tag, or the `sha256-` tag of a referrers list.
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

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

        #[test]
        fn an_event_names_only_ecr_and_never_our_own_pushes(
            account in "123456789012|[0-9a./@]{1,13}",
            region in "us-east-1|[a-z1./#-]{1,12}",
            tag in "v1|v1-soci|sha256-0|.{0,4}",
        ) {
            let detail = json!({ "action-type": "PUSH", "result": "SUCCESS", "repository-name": "app", "image-tag": tag });
            let push = PushEvent::parse(&json!({ "source": "aws.ecr", "account": account, "region": region, "detail": detail }).to_string());
            prop_assert!(matches!(push, Ok(Some(_))) || (&*account, &*region, &*tag) != ("123456789012", "us-east-1", "v1"));
            if let Ok(Some(push)) = push {
                prop_assert!(!tag.ends_with("-soci") && push.registries.iter().all(|name| EcrHost::recognise(name.as_str()).is_some()));
            }
        }
    }
}
