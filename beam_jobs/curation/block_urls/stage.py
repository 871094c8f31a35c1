"""The stage. A machine's workers share one array of the lists' hashes.

A record's address is its `url`, `meta.url` or `metadata.url`, or else its id, if that starts with `http` or `www.`. A
masked corpus has lost the hosts that were IP addresses, unless `url` was its `--id-column`. Those records are kept, and
counted.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

import numpy as np

from beam_jobs.curation.block_urls.keys import Address
from beam_jobs.curation.block_urls.lists import OPTION, hashes_of, read_lists
from beam_jobs.curation.large_files import Files, LargeFile
from beam_jobs.curation.mask_pii.ip_addresses import IPV4_STAND_IN, IPV6_STAND_IN
from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format.arithmetic import Array
from shard_format.rules import Rules
from shard_format.tally import Group, Tally

NO_ADDRESS = f"the record has no address, so {OPTION} cannot judge it"
MASKED_HOST = f"the record's host was masked earlier, so {OPTION} cannot judge it"
_STAND_INS = {Address.of(host).host for host in (IPV4_STAND_IN, f"[{IPV6_STAND_IN}]")}


class BlockUrls(Stage):
    block_urls: Annotated[
        Files,
        setting("curation", "Drop the domains and addresses in this list.", each="FILE", in_identity=False),
    ] = ()

    changes_documents = False

    @property
    def name(self) -> str:
        return "blocked"

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        file = LargeFile.holding(read_lists(self.block_urls).data, recipe.output, f"The list of {OPTION}")
        return Assets(file.encode(), {f"the hash of {OPTION}' entries": file.digest})

    def load(self, assets: bytes, rules: Rules) -> Curate:
        return partial(_curate, LargeFile.decode(assets).mapped().bytes.view("<u8"))


def _curate(listed: Array, documents: list[Document]) -> Tally:
    judged = [document for document in documents if document.address]
    addresses = [Address.of(document.address or "") for document in judged]
    for reason, keys_of in (("its address is listed", Address.pages), ("its domain is listed", Address.domains)):
        for number in _with_a_key_in(listed, addresses, keys_of):
            judged[number].drop(reason)
    masked = sum(address.host in _STAND_INS for address in addresses)
    return Tally({Group.NOTED.key(NO_ADDRESS): len(documents) - len(judged), Group.NOTED.key(MASKED_HOST): masked})


def _with_a_key_in(listed: Array, addresses: list[Address], keys_of: Callable[[Address], Iterable[str]]) -> list[int]:
    keys = [list(keys_of(address)) for address in addresses]
    hashes = hashes_of(key for own in keys for key in own)
    owners = np.repeat(np.arange(len(keys)), [len(own) for own in keys])
    return list(owners[listed.take(np.searchsorted(listed, hashes), mode="clip") == hashes])
