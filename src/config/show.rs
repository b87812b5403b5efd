//! Prints the settings in force as a config file with its secrets hidden.

use std::fmt;

use serde::{Serialize, Serializer};
use toml::{Table, Value};

use super::{
    Config, Secret,
    value::{Period, Size},
};

pub const HIDDEN: &str = "<hidden>";

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Text(_) => to.serialize_str(HIDDEN),
            Self::File(path) => to.collect_map([("file", path)]),
        }
    }
}

pub fn hidden<S: Serializer>(secret: &Option<String>, to: S) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(|_| HIDDEN).serialize(to)
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rule, tls) = (&self.rules.otherwise, self.tls.as_ref());
        macro_rules! table {
            ($($key:ident: $value:expr,)*) => { [$((stringify!($key), Value::try_from($value).ok())),*] };
        }
        let entries = table! {
            listen: self.listen,
            admin_listen: self.admin_listen,
            admin_token: &self.admin_token,
            admin_tls_cert: self.admin_tls.as_ref().map(|tls| &tls.certificates[0].cert),
            admin_tls_key: self.admin_tls.as_ref().map(|tls| &tls.certificates[0].key),
            cache_dir: &self.cache_dir,
            cache_size: Size(self.cache_size),
            kubelet_disk: &self.kubelet_disk,
            memory_size: Size(self.memory_size),
            tag_ttl: Period(self.tag_ttl),
            stale_ttl: Period(self.stale_ttl),
            span_size: Size(rule.span_size),
            min_layer_size: rule.min_layer_size.map(Size),
            index_wait: Period(rule.index_wait),
            prefetch_size: rule.prefetch_size.map(Size),
            lazy_zstd: rule.lazy_zstd,
            redirect: rule.redirect,
            drain_timeout: Period(self.drain_timeout),
            log_level: self.log_level.as_str().to_ascii_lowercase(),
            log_format: self.log_format,
            access_ttl: Period(self.access_ttl),
            access_grace: Period(self.access_grace),
            token_ttl: Period(self.token_ttl),
            tls_client_ca: tls.and_then(|tls| tls.client_ca.as_ref()),
            certificate: tls.map(|tls| &tls.certificates),
            plain_http: self.plain_http,
            proxy_protocol_from: &self.proxy_protocol_from,
            host_names: &self.host_names,
            max_connections: self.limits.max_connections,
            max_answers: self.limits.max_answers,
            answer_memory: Size(self.limits.answer_memory),
            client_timeout: Period(self.limits.client_timeout),
            retention: Period(self.retention),
            bucket: &self.bucket,
            bucket_kms_key: &self.bucket_kms_key,
            bucket_renew_after: Period(self.bucket_renew_after),
            queue: &self.queue,
            on_push: &self.on_push,
            warm_images: &self.warm_images,
            warm_pods: &self.warm_pods,
            saturated_at: Size(self.saturated_at),
            redirect_ttl: Period(self.redirect_ttl),
            upstream: &self.upstreams,
            client: &self.clients,
            rule: &*self.rules.rules,
        };
        let is_set = |value: &Value| value.as_array().is_none_or(|list| !list.is_empty());
        Table::from_iter(entries.into_iter().filter_map(|(key, value)| Some((key.into(), value.filter(is_set)?))))
            .fmt(f)
    }
}
