//! Reads the versions that other programs state.

pub use semver::Version;

/// Reads the release that a version begins with. Packagers append text that semver refuses, as in `v1.7.24~ds1`.
pub fn release_in(text: &str) -> Option<Version> {
    let numbers = text.trim_start_matches('v').split(|own: char| !own.is_ascii_digit() && own != '.').next()?;
    numbers.trim_end_matches('.').parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_packagers_append_is_ignored() {
        for text in ["0.14.1", "v0.14.1", "v0.14.1.m", "0.14.1~ds1", "v0.14.1-3-g0a1b2c3", "0.14.1-0ubuntu1~24.04.1"] {
            assert_eq!(release_in(text), Some(Version::new(0, 14, 1)), "{text}");
        }
        assert_eq!(["containerd", "0a1b2c3", ""].map(release_in), [None, None, None]);
    }
}
