//! The `publish` command, which builds an image's index or its repacked copy locally, and pushes it to a registry.

mod display;

use std::{
    collections::HashMap,
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Error, Result, ensure};

use self::display::PassDisplay;
use crate::{
    api::admin::Inspection,
    config::{Config, PieceSize, Secret, Settings, Size, SociVersion, SpanSize, UpstreamConfig},
    oci::{Digest, ImageName, Platform, Tag},
    ops::{Destination, PassProgress, Publication, Repacker},
    services::Services,
    starts::learning::Learnt,
    store::Store,
    telemetry,
    upstream::Upstreams,
};

/// A repack reads each byte once, so its cache needs room only for what is read ahead.
const REPACKING_CACHE: u64 = 256 << 20;
const INDEX_ONLY: [&str; 4] = ["soci", "profile", "span_size", "min_layer_size"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The image to index or to repack
    image: String,
    /// The SOCI version: v2 pushes a new image under a tag; v1 adds a referrer to the unchanged image
    #[arg(long, default_value = "v2", value_name = "VERSION")]
    soci: SociVersion,
    /// In place of an index, push a copy with zstd layers, which is quicker to pull in full
    #[arg(long, conflicts_with_all = INDEX_ONLY)]
    repack: bool,
    /// Repack, and cut layers into pieces of about this size, uncompressed, for nodes that unpack many layers at once
    #[arg(long, value_name = "SIZE", conflicts_with_all = INDEX_ONLY)]
    split: Option<PieceSize>,
    /// Publish in this repository. For an index, the image is copied there too
    #[arg(long, value_name = "REPOSITORY")]
    to: Option<String>,
    /// The tag of a v2 image or of a repacked copy [default: <tag>-soci, or <tag>-zstd]
    #[arg(long)]
    tag: Option<Tag>,
    /// The platform to index or to repack; repeat the flag for several [default: linux/amd64, or the image's only platform]
    #[arg(long, value_name = "OS/ARCH", value_delimiter = ',')]
    platform: Vec<Platform>,
    /// Include the prefetch that a proxy has learnt of this image, or of an earlier build. FILE is the output of
    /// `inspect --json`, or - for standard input
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Overwrite the tag even if soci-proxy did not create it
    #[arg(long)]
    force: bool,
    /// Build the index or the copy and print its digest, but push nothing
    #[arg(long)]
    dry_run: bool,
    /// A login for the registry that is pushed to [default: the config's, or Docker's credentials, or AWS's for ECR]
    #[arg(long, env = "SOCI_PROXY_LOGIN", value_name = "USER:PASSWORD", hide_env_values = true)]
    login: Option<String>,
    /// The proxy's config file, for its upstreams and rules
    #[arg(long, env = "SOCI_PROXY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The URL of a registry that is not at https://NAME
    #[arg(long, value_name = "NAME=URL")]
    upstream: Vec<UpstreamConfig>,
    /// How much of a layer, uncompressed, a node fetches at a time [default: 4MiB]
    #[arg(long, value_name = "SIZE")]
    span_size: Option<SpanSize>,
    /// Layers smaller than this are not indexed [default: 10MiB, or 100KiB in an image with 16 layers under 10MiB]
    #[arg(long, value_name = "SIZE")]
    min_layer_size: Option<Size>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { image, soci: version, to, tag, platform: platforms, force, dry_run, split, .. } = arguments;
    ensure!(tag.is_none() || version == SociVersion::V2, "--tag is for v2: a v1 index has no tag");
    ensure!(
        to.as_ref().is_none_or(|to| !to.rsplit('/').next().unwrap_or(to).contains([':', '@'])),
        "--to names a repository, without a tag or a digest"
    );
    let profiles = arguments.profile.as_deref().map(profiles).transpose()?;
    let folder = tempfile::Builder::new().prefix("soci-proxy-").tempdir()?;
    let settings =
        Settings::transient(folder.path(), arguments.upstream, arguments.span_size, arguments.min_layer_size);
    let mut config = Config { bucket: None, ..Config::load(arguments.config.as_deref(), settings)? };
    for name in [&image].into_iter().chain(&to) {
        let registry = name.parse::<ImageName>().map_err(Error::msg)?.registry;
        if config.upstreams.iter().all(|upstream| !upstream.name.matches(&registry)) {
            config.upstreams.push(registry.as_str().parse().map_err(Error::msg)?);
        }
    }
    if let Some(login) = super::login(arguments.login.as_deref())? {
        let target = to.as_ref().unwrap_or(&image).parse::<ImageName>().map_err(Error::msg)?.registry;
        // The entry is one of its own, since a pattern would lend the login to the other registries that it matches.
        let mut own = config.upstreams.iter().find(|own| own.name.matches(&target)).expect("it was added").clone();
        own.name = target.as_str().parse().map_err(Error::msg)?;
        (own.username, own.password) = (Some(login.user().into()), Some(Secret::Text(login.secret().into())));
        config.upstreams.retain(|other| other.name != own.name);
        config.upstreams.insert(0, own);
    }
    let docker = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".docker")));
    let docker = docker.map(|folder| folder.join("config.json")).filter(|path| path.is_file());
    config
        .upstreams
        .iter_mut()
        .for_each(|upstream| upstream.docker_config = upstream.docker_config.take().or(docker.clone()));
    let repacks = arguments.repack || split.is_some();
    if repacks {
        config.memory_size = REPACKING_CACHE;
    }
    telemetry::start_logs(config.log_level, false)?;

    let publish = async {
        let services = Services::new(&config, Store::open(&config)?, Upstreams::new(&config.upstreams).await?);
        services.policy.read().await;
        let (from, reference) = services.upstreams.locate(&image).map_err(Error::msg)?;
        let to = to.map(|to| services.upstreams.locate(&to)).transpose().map_err(Error::msg)?.map(|(to, _)| to);
        let destination =
            Destination { to, own_tag: ImageName::tag_beside_digest(&image), tag, platforms, force, dry_run };
        let published = if repacks {
            let repacker = Repacker {
                store: split.and_then(|_| lasting_store(&mut config)).unwrap_or(services.store.clone()),
                ..services.repacker()
            };
            let (target, display) = (destination.to.as_ref().unwrap_or(&from), PassDisplay::default());
            let (report, watch) = (|step| display.say(step), |pass: PassProgress<'_>| display.show(pass));
            let copy = Box::pin(repacker.repack((&from, &reference), (&destination, split), &report, &watch)).await;
            copy.map(|(_, copy)| vec![format!("{target}@{}", copy.digest)])
        } else {
            let options = Publication { version, destination, prefetch: profiles.is_some(), profiles };
            services.publisher().publish(&from, &reference, &options, &|step| eprintln!("{step}")).await
        };
        published.map_err(|error| Error::new(error).context(format!("cannot publish {image}")))
    };
    // Ctrl-C is caught so that the temporary folder is still removed.
    let interruptible = async {
        tokio::select! { published = publish => published, _ = tokio::signal::ctrl_c() => Err(Error::msg("interrupted")) }
    };
    Ok(writeln!(io::stdout(), "{}", super::block_on(interruptible)??.join("\n"))?)
}

/// Opens the user's store of how layers were cut. Without it, a later run reads those layers again.
fn lasting_store(config: &mut Config) -> Option<Arc<Store>> {
    config.cache_dir = dirs::cache_dir()?.join("soci-proxy-publish");
    Store::open(config).ok().map(Arc::new)
}

fn profiles(path: &Path) -> Result<HashMap<Digest, Learnt>> {
    let inspection: Inspection = serde_json::from_str(&super::read_text(path)?)
        .with_context(|| format!("{} is not the output of `soci-proxy inspect --json`", path.display()))?;
    let layers = inspection.images.into_iter().flat_map(|image| image.layers);
    Ok(layers.filter_map(|layer| Some((layer.digest, layer.profile?))).filter(|(_, own)| !own.hot.is_empty()).collect())
}
