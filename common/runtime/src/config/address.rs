use std::fmt;
use std::ops::Deref;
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

/// The nodes of one cluster, of which there is at least one. It is written as a list, or as one text with commas.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Addresses(Vec<Address>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a URL, or a list of URLs")]
enum Written {
    Text(String),
    List(Vec<String>),
}

impl Deref for Addresses {
    type Target = [Address];

    fn deref(&self) -> &[Address] {
        &self.0
    }
}

impl FromStr for Addresses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A password may hold a comma, so only one that a scheme follows begins another URL.
        let begins_url = |piece: &str| {
            piece.trim_start().split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(char::is_alphabetic))
        };
        let pieces = Vec::from_iter(text.split(','));
        Written::List(pieces.chunk_by(|_, next| !begins_url(next)).map(|url| url.join(",")).collect()).try_into()
    }
}

impl TryFrom<Written> for Addresses {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Text(text) => text.parse(),
            Written::List(urls) if urls.is_empty() => Err("the list has no URL".into()),
            Written::List(urls) => urls.iter().map(|url| url.parse()).collect::<Result<_, _>>().map(Self),
        }
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(Address::to_string)).join(", "))
    }
}
