# build.sh stages the files and defines the macros.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.zstdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: slurmfit
Version: %{release_version}
Release: 1%{?dist}
Summary: %{summary_text}
License: Unspecified
AutoReqProv: no
Requires: /usr/bin/python%{python_version}, libgomp, lua-socket, systemd

%description
%{summary_text}.

%install
mkdir -p %{buildroot}
cp -al %{staged}/. %{buildroot}

%post -f %{scripts}/after-install.sh

%preun -f %{scripts}/before-removal.sh

%files
%dir /etc/slurmfit
%config(noreplace) /etc/slurmfit/slurmfit.toml
/opt/slurmfit
/usr/bin/slurmfit
/usr/lib/systemd/system/slurmfit-*
/usr/lib/sysusers.d/slurmfit.conf
/usr/lib/tmpfiles.d/slurmfit.conf
/usr/lib/slurmfit
/usr/share/slurmfit
/usr/share/bash-completion/completions/slurmfit
/usr/share/zsh/vendor-completions/_slurmfit
/usr/share/fish/vendor_completions.d/slurmfit.fish
%doc /usr/share/doc/slurmfit
