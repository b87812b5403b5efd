//! Recognises and generates ECR host names. They have the form
//! `<account>.dkr.ecr[-fips].<region>.<partition's domain>`, with `dkr-ecr` in place of `dkr.ecr` for dual-stack
//! endpoints.

const DOMAINS: [&str; 7] = [
    "amazonaws.com",
    "amazonaws.com.cn",
    "amazonaws.eu",
    "c2s.ic.gov",
    "sc2s.sgov.gov",
    "cloud.adc-e.uk",
    "csp.hci.ic.gov",
];
const DUAL_STACK_DOMAINS: [&str; 2] = ["on.aws", "on.amazonwebservices.com.cn"];

/// Identifies the ECR API endpoint that issues a registry's password. One password works for every account in a region.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum EcrHost {
    Private { region: String, fips: bool, dual_stack: bool },
    Public,
}

impl EcrHost {
    pub fn recognise(host: &str) -> Option<Self> {
        if matches!(host, "public.ecr.aws" | "ecr-public.aws.com") {
            return Some(Self::Public);
        }
        let (account, rest) = host.split_once('.')?;
        let rest = rest.strip_prefix("dkr.ecr").or_else(|| rest.strip_prefix("dkr-ecr"))?;
        let (fips, rest) = rest.strip_prefix("-fips").map_or((false, rest), |rest| (true, rest));
        let (region, domain) = rest.strip_prefix('.')?.split_once('.')?;
        let dual_stack = DUAL_STACK_DOMAINS.contains(&domain);
        let is_account = account.len() == 12 && account.bytes().all(|digit| digit.is_ascii_digit());
        // The region must start with a word of letters only. With `s3-us-west-2` in its place, the host would be an S3
        // bucket that anyone could own.
        let is_region =
            region.split_once('-').is_some_and(|(area, _)| area.bytes().all(|byte| byte.is_ascii_lowercase()));
        (is_account && is_region && (dual_stack || DOMAINS.contains(&domain))).then(|| Self::Private {
            region: region.into(),
            fips,
            dual_stack,
        })
    }

    /// Returns every host name that an account's registry in a region may have.
    pub fn names(account: &str, region: &str) -> Vec<String> {
        let forms = DOMAINS
            .map(|domain| ("dkr.ecr", domain))
            .into_iter()
            .chain(DUAL_STACK_DOMAINS.map(|domain| ("dkr-ecr", domain)));
        let names = forms.flat_map(|(service, domain)| {
            ["", "-fips"].map(|fips| format!("{account}.{service}{fips}.{region}.{domain}"))
        });
        names.filter(|name| Self::recognise(name).is_some()).collect()
    }

    /// Whether a pattern of host names, in which `*` is the wildcard, could match an ECR registry.
    pub fn may_be_among(pattern: &str) -> bool {
        let tail = pattern.rsplit('*').next().unwrap_or_default();
        DOMAINS.iter().chain(&DUAL_STACK_DOMAINS).any(|domain| tail.ends_with(domain) || domain.ends_with(tail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_is_recognised_and_no_look_alike() {
        for (rest, region, fips, dual_stack) in [
            ("dkr.ecr.us-east-1.amazonaws.com", "us-east-1", false, false),
            ("dkr.ecr-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1", true, false),
            ("dkr.ecr.cn-north-1.amazonaws.com.cn", "cn-north-1", false, false),
            ("dkr.ecr.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1", false, false),
            ("dkr.ecr.us-iso-east-1.c2s.ic.gov", "us-iso-east-1", false, false),
            ("dkr.ecr.us-isob-east-1.sc2s.sgov.gov", "us-isob-east-1", false, false),
            ("dkr.ecr.eu-isoe-west-1.cloud.adc-e.uk", "eu-isoe-west-1", false, false),
            ("dkr.ecr.us-isof-south-1.csp.hci.ic.gov", "us-isof-south-1", false, false),
            ("dkr-ecr-fips.us-east-2.on.aws", "us-east-2", true, true),
            ("dkr-ecr.cn-north-1.on.amazonwebservices.com.cn", "cn-north-1", false, true),
        ] {
            let expected = EcrHost::Private { region: region.into(), fips, dual_stack };
            assert_eq!(EcrHost::recognise(&format!("123456789012.{rest}")), Some(expected));
        }
        for host in [
            "123456789012.dkr.ecr.us-east-1.amazonaws.com.example",
            "123456789012.dkr.ecr.s3-us-west-2.amazonaws.com",
            "1234.dkr.ecr.us-east-1.amazonaws.com",
        ] {
            assert_eq!(EcrHost::recognise(host), None, "{host}");
        }
    }
}
