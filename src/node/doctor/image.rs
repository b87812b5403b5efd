//! Checks whether the image has an index, or can get one.

use bytesize::ByteSize;
use toml::Table;

use super::{Findings, Severity};
use crate::{
    node::host::{
        AGENT, Host,
        layout::{DOCKER_CONFIG, KUBELET_CONFIGS, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET},
        way::Way,
    },
    oci::{Descriptor, ImageName, Manifest, Platform, Reference},
    soci::{self, INTENT_HEADER, Intent, NODE_HEADER},
    upstream::{Error, Remote},
};

/// Checks the image, and returns whether it uses SOCI v2: its manifest names a v2 index, or its tag asks for one.
pub async fn check(
    host: &Host,
    name: &ImageName,
    way: Option<Way>,
    login: Option<&str>,
    findings: &mut Findings,
) -> bool {
    let asks_for_v2 = matches!(&name.reference, Reference::Tag(tag) if soci::tag_behind(tag).is_some());
    let Some(way) = way else { return asks_for_v2 };
    let checked = async {
        let (remote, manifest) = fetch(host, name, &way, login, findings).await?;
        check_layers(host, &remote, manifest, asks_for_v2, findings).await
    };
    checked.await.unwrap_or_else(|error| {
        match error {
            Error::NotFound => findings.problem(
                "no-such-image",
                "The proxy does not find the image.",
                "Check its name, and that its registry is one of the proxy's upstreams.",
            ),
            Error::Barred => {
                findings.problem("barred", "The proxy's operator has denied the image.", "See `soci-proxy allow`.")
            }
            Error::Denied(_) | Error::NoLogin(_) => {
                findings.add(
                    Severity::Unknown,
                    "denied",
                    format!("The image could not be read: {error}"),
                    "Give a pod's credentials with --login, and check that the registry is \
                     one of the proxy's upstreams.",
                );
            }
            _ => findings.add(
                Severity::Unknown,
                "upstream",
                format!("The image could not be read: {error}"),
                "See the proxy's log.",
            ),
        }
        asks_for_v2
    })
}

/// Fetches the manifest. `login` holds the credential settings, with the same keys as an upstream's config.
async fn ask(name: &ImageName, way: &Way, login: Table) -> Result<(Remote, Manifest), Error> {
    let remote = way.remote(name.repository.clone(), login).await?;
    remote.manifest(&name.reference).await.map(|manifest| (remote, manifest))
}

/// Fetches the manifest anonymously and, if that is denied, as the stock snapshotter does with root's Docker config.
async fn fetch_as_node(host: &Host, name: &ImageName, way: &Way) -> Result<(Remote, Manifest), Error> {
    let mut login = Way::without_login();
    let answer = ask(name, way, login.clone()).await;
    match (&answer, host.files.path(DOCKER_CONFIG).filter(|path| path.is_file() && !host.has_plugin(AGENT))) {
        (Err(Error::Denied(_)), Some(path)) => {
            login.insert("docker_config".into(), path.display().to_string().into());
            ask(name, way, login).await.or(answer)
        }
        _ => answer,
    }
}

async fn fetch(
    host: &Host,
    name: &ImageName,
    way: &Way,
    login: Option<&str>,
    findings: &mut Findings,
) -> Result<(Remote, Manifest), Error> {
    let refusal = match fetch_as_node(host, name, way).await {
        Err(refusal @ Error::Denied(_)) => refusal,
        answer => return answer,
    };
    let has_keychain = ["cri_keychain", "kubeconfig_keychain"]
        .map(|table| host.snapshotter.flag(&[table], "enable_keychain") == Some(true));
    let passes_by = |path: &&str| {
        host.files.get(path).is_ok_and(|text| text.is_some_and(|text| !text.contains(SNAPSHOTTER_SOCKET)))
    };
    if !host.has_plugin(AGENT) && !has_keychain[1] && (!has_keychain[0] || KUBELET_CONFIGS.iter().any(passes_by)) {
        let fix = format!(
            "Set [cri_keychain] enable_keychain = true in {SNAPSHOTTER_CONFIG}, \
             and the kubelet's imageServiceEndpoint to unix://{SNAPSHOTTER_SOCKET}."
        );
        findings.problem(
            "no-credentials",
            "The image needs credentials, and a pod's would not reach the snapshotter.",
            fix,
        );
    }
    match login.map(|login| login.split_once(':').unwrap_or((login, ""))) {
        Some((user, password)) => {
            ask(name, way, Table::from_iter([("username".into(), user.into()), ("password".into(), password.into())]))
                .await
        }
        None if crate::config::EcrHost::recognise(name.registry.as_str()).is_some() => {
            ask(name, way, Table::new()).await
        }
        None => Err(refusal),
    }
}

async fn check_layers(
    host: &Host,
    remote: &Remote,
    mut manifest: Manifest,
    asks_for_v2: bool,
    findings: &mut Findings,
) -> Result<bool, Error> {
    let platform = Platform::linux(std::env::consts::ARCH);
    if let Some((digest, _)) = manifest.images_for(std::slice::from_ref(&platform)).first() {
        manifest = remote.manifest(&Reference::Digest(*digest)).await?;
    }
    let Some(image) = manifest.image().filter(|image| image.is_runnable()) else {
        findings.problem("platform", format!("There is no image for {platform} under this name."), "Build one.");
        return Ok(asks_for_v2);
    };
    let is_agent = host.has_plugin(AGENT);
    if image.annotations.contains_key(soci::INDEX_ANNOTATION) && !is_agent {
        return Ok(true);
    }
    let said = [(NODE_HEADER, "doctor".into()), (INTENT_HEADER, Intent::Check.to_string())];
    let said = said.into_iter().filter(|_| is_agent);
    let page = remote.clone().with_headers(said).index_page(&manifest.digest, None).await?;
    let index =
        page.list.manifests.iter().find(|referrer| referrer.is_of_type(soci::INDEX_V1)).and_then(|own| own.digest());
    let has_index = page.next.is_none().then_some(index.is_some());
    let has_zstd = image.layers.iter().any(|layer| soci::is_zstd(&layer.media_type));
    let has_copies = match index.filter(|_| has_zstd) {
        Some(index) => remote
            .manifest(&Reference::Digest(index))
            .await?
            .image()
            .iter()
            .flat_map(soci::indexed_layers)
            .any(|layer| layer.copy.is_some()),
        None => false,
    };
    if has_copies && !is_agent && host.files.program("nerdctl").is_some() {
        findings.warning(
            "nerdctl",
            "Its zstd layers are read from gzip copies. After a pull with nerdctl, reads near the end of each would fail.",
            "Pull it through CRI or with ctr, or use its -soci tag, or turn lazy_zstd off for its repository.",
        );
    }
    // An index that is being built may turn out to have copies.
    let may_be_lazy = |layer: &Descriptor| {
        soci::is_indexable(&layer.media_type)
            || (soci::is_zstd(&layer.media_type) && (has_copies || has_index.is_none()))
    };
    let size = |is_lazy| {
        let layers = image.layers.iter().filter(|layer| may_be_lazy(layer) == is_lazy);
        layers.fold(0_u64, |sum, layer| sum.saturating_add(layer.size))
    };
    let (whole, lazy) = (size(false), size(true));
    if whole > 0 {
        let message = format!(
            "{} of its {} are zstd or other layers that SOCI cannot load lazily.",
            ByteSize(whole),
            ByteSize(whole.saturating_add(lazy))
        );
        findings.add(
            if whole > lazy { Severity::Problem } else { Severity::Warning },
            "zstd",
            message,
            "For zstd, set lazy_zstd on the proxy or use the image's -soci tag. Otherwise push it with gzip layers.",
        );
    }
    match has_index {
        None => findings.warning(
            "building",
            "The proxy is building the index, and a pull would wait for it.",
            "Warm images before they are needed.",
        ),
        Some(false) if whole <= lazy => {
            findings.problem(
                "no-index",
                "The proxy gives this image no index.",
                page.obstacle.map(|text| text.replace(char::is_control, " ")).as_deref().unwrap_or(
                    "See the proxy's log and rules: the layers may be too small or unindexable, or indexing may be off.",
                ),
            );
        }
        Some(true) if asks_for_v2 && !is_agent => findings.warning(
            "no-variant",
            "The -soci tag resolves to the original image.",
            format!("Name {platform} in the platforms of the proxy's rule."),
        ),
        Some(_) => {}
    }
    Ok(false)
}
