//! Watches the cluster's pending pods, and warms their images while their nodes boot.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, PodSpec, Secret};
use kube::{
    Api, Client, Config,
    runtime::{WatchStreamExt, watcher},
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::Upcoming;
use crate::{
    base::{lru::Lru, net::Proxies, tasks},
    config::{WarmPods, is_kubernetes_name},
    oci::{Object, Platform, Reference},
    telemetry::Throttle,
    upstream::{DockerConfig, Remote, logins_for},
};

/// The pods of a gang all name one image, so it is warmed only once in this time.
const ONCE_IN: Duration = Duration::from_secs(60);
/// Images beyond this many that wait their turn are left to their first pull.
const MAX_WAITING: usize = 256;
const MAX_SECRETS: usize = 16;
/// Each login that is tried costs a request, and a failed one may count towards a lockout.
const MAX_LOGINS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);
const ARCHITECTURE: &str = "kubernetes.io/arch";

/// One image of a pod. Pods that differ in none of these fields are one piece of work.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PodImage {
    image: String,
    architectures: BTreeSet<String>,
    namespace: String,
    secrets: Vec<String>,
}

pub async fn watch_pods(upcoming: Arc<Upcoming>, settings: WarmPods) {
    let (client, complaints) = (connect().await, Throttle::default());
    let apis = match &settings.namespaces[..] {
        [] => vec![Api::<Pod>::all(client.clone())],
        named => named.iter().map(|name| Api::namespaced(client.clone(), name)).collect(),
    };
    // The selector spares us the running pods, of which a large cluster has 100,000.
    let pending = |api| {
        watcher(api, watcher::Config::default().fields("status.phase=Pending"))
            .default_backoff()
            .applied_objects()
            .boxed()
    };
    let mut pods = stream::select_all(apis.into_iter().map(pending));
    let (recent, room): (Lru<PodImage, ()>, _) =
        (Lru::new(10_000).time_to_live(ONCE_IN), Arc::new(Semaphore::new(MAX_WAITING)));
    while let Some(pod) = pods.next().await {
        if let Err(error) = &pod
            && complaints.allows()
        {
            warn!(cause = describe(error), "cannot watch the pending pods; pulls go on");
        }
        for wanted in pod.iter().flat_map(images_of) {
            let located = locate(&upcoming, &wanted.image).filter(|(remote, _)| settings.wants(remote.id()));
            if let (Some((remote, reference)), Ok(place)) = (located, room.clone().try_acquire_owned())
                && recent.add(wanted.clone())
            {
                let (upcoming, client) = (upcoming.clone(), client.clone());
                tasks::start_job("the warming of a pod's image", async move {
                    let remote = with_pull_secret(&client, remote, &reference, &wanted).await;
                    let platforms = Vec::from_iter(
                        wanted.architectures.iter().filter_map(|own| format!("linux/{own}").parse::<Platform>().ok()),
                    );
                    let by = format!("a pending pod in {}", wanted.namespace);
                    // An image need not have every platform that its pod would accept.
                    for platforms in platforms.chunks(1).chain(platforms.is_empty().then_some(&[][..])) {
                        upcoming.warm(&remote, &reference, platforms, &by).await;
                    }
                    drop(place);
                });
            }
        }
    }
}

/// Uses `KUBECONFIG` or the pod's service account. The cause of a failure is left out, since it may quote a secret.
async fn connect() -> Client {
    loop {
        match Config::infer().await.map(|config| Client::try_from(Proxies::from_env().exempt_cluster(config))) {
            Ok(Ok(client)) => return client,
            _ => warn!("[warm_pods] needs a service account's token or a kubeconfig, and neither can be used"),
        }
        sleep(ONCE_IN).await;
    }
}

fn describe(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(refusal))
        | WatchStartFailed(kube::Error::Api(refusal))
        | WatchError(refusal) => refusal.message.clone(),
        _ => "the Kubernetes API cannot be reached".into(),
    }
}

/// A pod may also name its image as `<proxy>/<upstream>/<repository>`.
fn locate(upcoming: &Upcoming, image: &str) -> Option<(Remote, Reference)> {
    let behind_proxy = || {
        let (_, rest) = image.split_once('/')?;
        upcoming.upstreams.named(&rest.split_once('/')?.0.parse().ok()?)?;
        upcoming.upstreams.locate(rest).ok()
    };
    upcoming.upstreams.locate(image).ok().or_else(behind_proxy)
}

fn images_of(pod: &Pod) -> Vec<PodImage> {
    let Some(spec) = pod.spec.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none()) else { return Vec::new() };
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let pulled =
        containers.filter(|own| own.image_pull_policy.as_deref() != Some("Never")).filter_map(|own| own.image.clone());
    let volumes = spec.volumes.iter().flatten().filter_map(|own| own.image.as_ref()?.reference.clone());
    let secrets =
        spec.image_pull_secrets.iter().flatten().map(|own| own.name.clone()).filter(|name| is_kubernetes_name(name));
    let (namespace, secrets) =
        (pod.metadata.namespace.clone().unwrap_or_default(), Vec::from_iter(secrets.take(MAX_SECRETS)));
    let wanted = |image| PodImage {
        image,
        architectures: architectures(spec),
        namespace: namespace.clone(),
        secrets: secrets.clone(),
    };
    pulled.chain(volumes).map(wanted).collect()
}

/// The architectures that the pod's node selector or required affinity names. If there are none, the rule decides.
fn architectures(spec: &PodSpec) -> BTreeSet<String> {
    if let Some(selected) = spec.node_selector.as_ref().and_then(|labels| labels.get(ARCHITECTURE)) {
        return [selected.clone()].into();
    }
    let required = spec
        .affinity
        .iter()
        .filter_map(|own| own.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref());
    let terms = required
        .flat_map(|required| &required.node_selector_terms)
        .flat_map(|term| term.match_expressions.iter().flatten());
    terms
        .filter(|own| own.key == ARCHITECTURE && own.operator == "In")
        .flat_map(|own| own.values.iter().flatten())
        .take(4)
        .cloned()
        .collect()
}

/// Adds a login from the pull secrets that the proxy may read.
async fn with_pull_secret(client: &Client, remote: Remote, reference: &Reference, wanted: &PodImage) -> Remote {
    let mut configs = Vec::new();
    for name in wanted.secrets.iter().filter(|_| remote.takes_logins()) {
        match timeout(PATIENCE, Api::<Secret>::namespaced(client.clone(), &wanted.namespace).get(name)).await {
            Ok(Ok(secret)) => configs.extend(config_in(&secret)),
            _ => debug!(namespace = wanted.namespace, secret = name, "a pull secret cannot be read"),
        }
    }
    with_accepted_login(remote, reference, &configs).await
}

/// Tries the logins that match in turn, as the kubelet does. The last one needs no trial.
async fn with_accepted_login(remote: Remote, reference: &Reference, configs: &[DockerConfig]) -> Remote {
    let (mut logins, image) = (logins_for(configs, remote.id()), Object::Manifest(reference.clone()));
    logins.truncate(MAX_LOGINS);
    for login in &logins {
        if Some(login) == logins.last()
            || Box::pin(remote.admits(Some(login.clone()), &image, Vec::new())).await.is_ok()
        {
            return remote.on_behalf_of(login);
        }
    }
    remote
}

fn config_in(secret: &Secret) -> Option<DockerConfig> {
    let data = |key: &str| Some(&secret.data.as_ref()?.get(key)?.0);
    match secret.type_.as_deref()? {
        "kubernetes.io/dockerconfigjson" => DockerConfig::parse(data(".dockerconfigjson")?).ok(),
        // The older form holds only what the newer has under `auths`.
        "kubernetes.io/dockercfg" => {
            DockerConfig::parse(&[&b"{\"auths\":"[..], data(".dockercfg")?, b"}"].concat()).ok()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Bench;

    #[test]
    fn the_logins_of_all_secrets_are_tried_until_one_is_accepted() {
        let secret = |kind: &str, content: serde_json::Value| {
            let data = [(format!(".{kind}"), k8s_openapi::ByteString(content.to_string().into()))];
            Secret { type_: Some(format!("kubernetes.io/{kind}")), data: Some(data.into()), ..Secret::default() }
        };
        let login = |password| json!({ "username": "user", "password": password });
        let secrets = [
            secret("dockerconfigjson", json!({ "auths": { "origin.test": login("old"), "*.t*": login("older") } })),
            secret("dockercfg", json!({ "*.test": login("right") })),
        ];
        Bench::with("", async |bench| {
            bench.push("v1", &[1]);
            bench.origin.behave(|origin| origin.logins = Some(vec!["user:right".into()]));
            let (configs, v1) =
                (Vec::from_iter(secrets.iter().filter_map(config_in)), Reference::Tag("v1".parse().unwrap()));
            assert!(bench.remote.manifest(&v1).await.is_err());
            with_accepted_login(bench.remote.clone(), &v1, &configs).await.manifest(&v1).await.unwrap();
        });
    }

    #[test]
    fn a_pod_names_every_image_that_it_will_pull_and_its_architectures() {
        let terms = json!([{ "matchExpressions": [{ "key": ARCHITECTURE, "operator": "In", "values": ["arm64"] }] }]);
        let pod = json!({ "metadata": { "namespace": "ml" }, "spec": {
            "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } },
            "imagePullSecrets": [{ "name": "../other/secrets/x" }, { "name": "pull" }],
            "initContainers": [{ "name": "a", "image": "init" }],
            "containers": [{ "name": "b", "image": "main" }, { "name": "c", "image": "local", "imagePullPolicy": "Never" }],
            "volumes": [{ "name": "d", "image": { "reference": "weights" } }],
        } });
        let wanted = images_of(&serde_json::from_value(pod).unwrap());
        assert_eq!(Vec::from_iter(wanted.iter().map(|own| &own.image)), ["init", "main", "weights"]);
        assert_eq!(
            (Vec::from_iter(&wanted[0].architectures), &wanted[0].secrets[..]),
            (vec![&"arm64".into()], &["pull".into()][..])
        );
    }
}
