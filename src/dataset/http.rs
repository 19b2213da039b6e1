//! The HTTP client: timeouts, the environment's proxy, and the system's root certificates.

use anyhow::{Result, bail, ensure};
use std::env;
use std::time::Duration;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// Timeout for connecting and for each read.
pub const IO_TIMEOUT: Duration = Duration::from_secs(8);
/// In ureq's order of precedence.
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub fn create_agent() -> Result<ureq::Agent> {
    // ureq skips a proxy variable that it cannot parse, and may then connect directly.
    if let Some((name, value)) = PROXY_VARIABLES.iter().find_map(|name| Some((name, get_variable(name)?))) {
        ensure!(
            value.to_str().is_some_and(|url| ureq::Proxy::new(url).is_ok()),
            "{name} is not a valid proxy URL. Set it to one such as http://HOST:PORT or socks5h://HOST:PORT, or unset it"
        );
    }
    let config = ureq::Agent::config_builder()
        .timeout_resolve(Some(IO_TIMEOUT))
        .timeout_connect(Some(IO_TIMEOUT))
        .timeout_per_read(Some(IO_TIMEOUT))
        .tls_config(TlsConfig::builder().root_certs(load_root_certificates()?).build())
        .user_agent(concat!("cifar/", env!("CARGO_PKG_VERSION")));
    Ok(config.build().new_agent())
}

fn get_variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's, or else Mozilla's.
fn load_root_certificates() -> Result<RootCerts> {
    let certificates = rustls_native_certs::load_native_certs().certs;
    match ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().find(|name| get_variable(name).is_some()) {
        _ if !certificates.is_empty() => {
            Ok(certificates.iter().map(|der| Certificate::from_der(der).to_owned()).into())
        }
        Some(name) => bail!("{name} names no readable PEM certificate. Correct it, or unset it"),
        None => Ok(RootCerts::WebPki),
    }
}
