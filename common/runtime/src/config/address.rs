use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use url::Url;

/// A URL that may hold a password. It prints as its host and port alone.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(Url);

impl Address {
    pub fn expose(&self) -> &Url {
        &self.0
    }

    pub(super) fn expect_scheme(&self, setting: &str, schemes: &[&str]) -> Result<(), String> {
        if schemes.contains(&self.0.scheme()) {
            return Ok(());
        }
        Err(format!("`{setting}` must start with {}:// or {}://", schemes[0], schemes[1]))
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |cause: &dyn fmt::Display| {
            format!("not a URL ({cause}); write scheme://user:password@host:port, with the password percent-encoded")
        };
        let url = Url::parse(text).map_err(|error| invalid(&error))?;
        // An unescaped `/`, `?` or `#` ends the authority early, and part of the password would pass for the host.
        let password_spilled = !url.scheme().starts_with("http") && url[url::Position::BeforePath..].contains('@');
        if password_spilled || !url.has_host() {
            return Err(invalid(&"no host found"));
        }
        Ok(Self(url))
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0[url::Position::BeforeHost..url::Position::AfterPort])
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
