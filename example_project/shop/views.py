from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from django_deadletter import get_progress
from django_deadletter.models import Job

from . import flows, gateway, services, tasks
from .models import Customer, Order


class SignUpForm(forms.Form):
    email = forms.CharField(max_length=254, help_text="Try alex@@example.com for a dead letter.")


class OrderForm(forms.Form):
    email = forms.EmailField(max_length=254)
    card_token = forms.ChoiceField(
        label="Card", choices=[("tok_visa", "A good card"), ("tok_declined", "A declined card")]
    )


class ParcelForm(forms.Form):
    email = forms.EmailField(max_length=254)


def home(request: HttpRequest) -> HttpResponse:
    sign_up = SignUpForm(request.POST if "sign_up" in request.POST else None, prefix="sign_up")
    order = OrderForm(request.POST if "order" in request.POST else None, prefix="order")
    parcel = ParcelForm(request.POST if "parcel" in request.POST else None, prefix="parcel")
    if sign_up.is_valid():
        services.sign_up(**sign_up.cleaned_data)
        return redirect("home")
    if order.is_valid():
        services.place_order(**order.cleaned_data)
        return redirect("home")
    if parcel.is_valid():
        services.order_parcel(**parcel.cleaned_data)
        return redirect("home")
    if "bill" in request.POST:
        flows.bill_everyone.enqueue()
        return redirect("home")
    if "export" in request.POST:
        return redirect("export", tasks.export_orders.enqueue().id)
    if "mend" in request.POST:
        try:
            gateway.mend_provider()
            messages.success(request, "The provider is healthy again.")
        except OSError as error:
            messages.error(request, f"The provider does not answer: {error}")
        return redirect("home")
    context = {
        "sign_up_form": sign_up,
        "order_form": order,
        "parcel_form": parcel,
        "settling": Order.objects.filter(status=Order.Status.SETTLING).order_by("-pk")[:10],
        "billings": Job.objects.filter(task=flows.bill_everyone.module_path).order_by("-pk")[:5],
        "customers": Customer.objects.order_by("-pk")[:10],
        "orders": Order.objects.order_by("-pk")[:10],
    }
    return render(request, "shop/home.html", context)


@require_POST
def webhook(request: HttpRequest, order_id: int) -> HttpResponse:
    """A button plays the provider. A real webhook would check a signature, not a CSRF token."""
    order = get_object_or_404(Order, pk=order_id)
    is_news = services.settle(order)
    messages.success(request, f"{order} has {'' if is_news else 'already '}settled.")
    return redirect("home")


def export(request: HttpRequest, job_id: int) -> HttpResponse:
    if not Job.objects.filter(pk=job_id, task=tasks.export_orders.module_path).exists():
        raise Http404
    result = tasks.export_orders.get_result(str(job_id))
    return render(request, "shop/export.html", {"result": result, "progress": get_progress(job_id)})
