//! Works out a fleet's replicas and monthly bill from measured figures and stated prices.

use std::fmt;

use clap::CommandFactory;

const DAYS: f64 = 30.0;
const HOURS: f64 = 730.0;
/// The bucket keeps each day's image for this many days, in parts of this many gigabytes.
const DAYS_KEPT: f64 = 14.0;
const PART: f64 = 0.008_389;
/// The share of a replica's sustained rate that `saturated_at` lets it use.
const HEADROOM: f64 = 0.8;
/// A node's background fetch asks for this many spans a second, of about this many gigabytes each.
const SPANS_A_SECOND: f64 = 10.0;
const SPAN: f64 = 0.002;
/// A frame of a start pack has about this many gigabytes.
const FRAME: f64 = 0.000_6;
const LARGEST_FLEET: u32 = 100_000;

/// Prints a fleet's replicas and monthly bill
#[derive(clap::Parser)]
pub struct Inputs {
    /// The fleet sizes
    #[arg(long, value_delimiter = ',', default_value = "100,1000,10000", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Vec<u32>,
    /// The gigabytes of a new image, which every node starts once a day
    #[arg(long, default_value = "20", value_parser = positive)]
    image: f64,
    /// The seconds within which all nodes start
    #[arg(long, default_value = "300", value_parser = positive)]
    window: f64,
    /// The zones that have nodes
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    zones: u32,
    /// Measured: the share of the image that the proxy sends to a node
    #[arg(long, default_value = "0.023", value_parser = positive)]
    sent_share: f64,
    /// Measured: the part of that share which is the index, and is never redirected
    #[arg(long, default_value = "0.0015", value_parser = positive)]
    index_share: f64,
    /// Measured: the GB/s at which containerd pulls without the proxy
    #[arg(long, default_value = "0.042", value_parser = positive)]
    pull_rate: f64,
    /// Measured: a learned start's time, as a share of that pull's
    #[arg(long, default_value = "0.05", value_parser = positive)]
    start_share: f64,
    /// Measured: the GB/s that one core sends over TLS
    #[arg(long, default_value = "1.1", value_parser = positive)]
    tls_rate: f64,
    /// Measured: the small answers a second that one core gives over TLS
    #[arg(long, default_value = "10000", value_parser = positive)]
    answer_rate: f64,
    /// The sustained GB/s of a replica's network, for each core: 0.039 on m5, and 0.049 on m6i and c6i
    #[arg(long, default_value = "0.039", value_parser = positive)]
    network_rate: f64,
    /// Dollars an hour for a node
    #[arg(long, default_value = "4", value_parser = positive)]
    node_price: f64,
    /// Dollars an hour for a Fargate core with 4 GB of memory
    #[arg(long, default_value = "0.0583", value_parser = price)]
    core_price: f64,
    /// Dollars a month for a replica's 200 GB disk
    #[arg(long, default_value = "15", value_parser = price)]
    disk_price: f64,
    /// Dollars an hour for the load balancer
    #[arg(long, default_value = "0.0225", value_parser = price)]
    balancer_price: f64,
    /// Dollars an hour for the endpoint in each zone
    #[arg(long, default_value = "0.01", value_parser = price)]
    endpoint_price: f64,
    /// Dollars a GB through PrivateLink and the load balancer, which ends TLS
    #[arg(long, default_value = "0.016", value_parser = price)]
    link_price: f64,
    /// Dollars a GB between zones
    #[arg(long, default_value = "0.02", value_parser = price)]
    zone_price: f64,
    /// Dollars a GB through a NAT gateway
    #[arg(long, default_value = "0.045", value_parser = price)]
    nat_price: f64,
    /// Dollars a GB-month in S3
    #[arg(long, default_value = "0.023", value_parser = price)]
    storage_price: f64,
    /// Dollars for 1,000 reads of S3
    #[arg(long, default_value = "0.0004", value_parser = price)]
    read_price: f64,
    /// Dollars for 1,000 writes to S3
    #[arg(long, default_value = "0.005", value_parser = price)]
    write_price: f64,
    /// Dollars for 1,000 requests to KMS
    #[arg(long, default_value = "0.003", value_parser = price)]
    kms_price: f64,
}

fn price(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..1e9).contains(number)).ok_or("expected a number from 0 to a billion")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    price(text).ok().filter(|&number| number >= 1e-6).ok_or("expected a number above 0 and below a billion")
}

/// One fleet's month. Traffic is in gigabytes, and costs are in dollars.
struct Month {
    replicas: f64,
    cores_each: f64,
    sent: f64,
    redirected: f64,
    bucket_requests: f64,
    compute: f64,
    link: f64,
    zones: f64,
    bucket: f64,
    saved: f64,
}

impl Month {
    fn bill(&self) -> f64 {
        self.compute + self.link + self.zones + self.bucket
    }
}

impl Inputs {
    fn month(&self, nodes: u32, redirects: bool) -> Month {
        let (nodes, zones) = (f64::from(nodes), f64::from(self.zones));
        let (all, rate) = (nodes * self.image, HEADROOM * self.network_rate.min(self.tls_rate));
        // A saturated replica redirects start packs, so the replicas need carry only the indexes in time.
        let peak = match redirects {
            true => all * self.index_share / self.window,
            false => all * self.sent_share / self.window + nodes * SPANS_A_SECOND * SPAN,
        };
        let cores = (peak / rate).max(nodes * SPANS_A_SECOND / (HEADROOM * self.answer_rate));
        let replicas_of = |cores_each: f64| (cores / cores_each).ceil().max(2.0);
        let cores_each = [2.0, 4.0, 8.0].into_iter().find(|&each| replicas_of(each) <= 4.0).unwrap_or(16.0);
        let replicas = replicas_of(cores_each);
        let sent =
            if redirects { (all * self.sent_share).min(replicas * cores_each * rate * self.window) } else { all };

        let parts = self.image / PART;
        let redirected_frames = (all * self.sent_share - sent).max(0.0) / FRAME;
        let (writes, reads) =
            (2.0 * parts, replicas * parts * if redirects { self.sent_share } else { 1.0 } + redirected_frames);
        let requests = (writes * self.write_price + reads * self.read_price) / 1000.0;
        let waiting = self.image / self.pull_rate * (1.0 - self.start_share);
        Month {
            replicas,
            cores_each,
            sent: DAYS * sent,
            redirected: DAYS * (all - sent).max(0.0),
            bucket_requests: DAYS * (writes + reads),
            compute: replicas * (cores_each * self.core_price * HOURS + self.disk_price),
            link: HOURS * (self.balancer_price + zones * self.endpoint_price) + DAYS * sent * self.link_price,
            zones: DAYS * sent * (1.0 - 1.0 / zones) * self.zone_price,
            bucket: DAYS * requests + DAYS_KEPT * self.image * self.storage_price,
            saved: DAYS * nodes * waiting / 3600.0 * self.node_price,
        }
    }

    /// The smallest fleet whose bill is at most this share of the waiting that it saves.
    fn smallest(&self, share: f64) -> String {
        let pays =
            |&nodes: &u32| Some(self.month(nodes, true)).is_some_and(|month| month.bill() <= share * month.saved);
        (1..=LARGEST_FLEET).find(pays).map_or("no number of".into(), |nodes| grouped(nodes.into()))
    }
}

fn grouped(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

fn dollars(amount: f64) -> String {
    format!("${}", grouped(amount))
}

impl fmt::Display for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, cell: &dyn Fn(u32, Month) -> String| {
            let cells = Vec::from_iter(self.nodes.iter().map(|&nodes| cell(nodes, self.month(nodes, true))));
            writeln!(f, "| {name} | {} |", cells.join(" | "))
        };
        let bucket_reads = |month: &Month| month.redirected / SPAN / 1000.0;
        row("Each month", &|nodes, _| format!("{} nodes", grouped(nodes.into())))?;
        row("---", &|_, _| "---".into())?;
        row("Replicas", &|_, own| format!("{} of {} cores", own.replicas, own.cores_each))?;
        row("Sent by the proxy", &|_, own| format!("{} GB", grouped(own.sent)))?;
        row("Redirected to signed URLs", &|_, own| format!("{} GB", grouped(own.redirected)))?;
        row("The replicas' cost", &|_, own| dollars(own.compute))?;
        row("PrivateLink and the load balancer", &|_, own| dollars(own.link))?;
        row("Traffic between zones", &|_, own| dollars(own.zones))?;
        row("The bucket", &|_, own| dollars(own.bucket))?;
        row("**The bill**", &|_, own| format!("**{}**", dollars(own.bill())))?;
        row("The waiting that it saves", &|_, own| dollars(own.saved))?;
        row("**The bill's share of that**", &|_, own| format!("**{:.2}**", own.bill() / own.saved))?;
        row("The bill with no redirects", &|nodes, _| dollars(self.month(nodes, false).bill()))?;
        row("Extra, if nodes reach S3 through a NAT gateway", &|_, own| dollars(own.redirected * self.nat_price))?;
        row("Extra, if redirects lead to the bucket", &|_, own| {
            dollars(bucket_reads(&own) * self.read_price + DAYS_KEPT * self.image * self.storage_price)
        })?;
        row("Extra, with `bucket_kms_key`", &|_, own| dollars(own.bucket_requests / 1000.0 * self.kms_price))?;
        row("Extra, with that key and redirects to the bucket", &|_, own| {
            dollars((own.bucket_requests / 1000.0 + bucket_reads(&own)) * self.kms_price)
        })?;
        let [even, half] = [1.0, 0.5].map(|share| self.smallest(share));
        writeln!(
            f,
            "\nThe stack pays for itself from {even} nodes, and costs at most half of what it saves from {half} nodes."
        )?;

        writeln!(f, "\n| Flag | Default | Meaning |\n| --- | --- | --- |")?;
        Self::command().get_arguments().try_for_each(|flag| {
            let (name, default) = (flag.get_long().unwrap_or_default(), flag.get_default_values().join(",".as_ref()));
            writeln!(f, "| `--{name}` | {} | {} |", default.display(), flag.get_help().cloned().unwrap_or_default())
        })
    }
}
