from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from . import gateway, services
from .models import Customer, Order


class SignUpForm(forms.Form):
    email = forms.CharField(max_length=254, help_text="Try alex@@example.com for a dead letter.")


class OrderForm(forms.Form):
    email = forms.EmailField(max_length=254)
    card_token = forms.ChoiceField(
        label="Card", choices=[("tok_visa", "A good card"), ("tok_declined", "A declined card")]
    )


def home(request: HttpRequest) -> HttpResponse:
    sign_up = SignUpForm(request.POST if "sign_up" in request.POST else None, prefix="sign_up")
    order = OrderForm(request.POST if "order" in request.POST else None, prefix="order")
    if sign_up.is_valid():
        services.sign_up(**sign_up.cleaned_data)
        return redirect("home")
    if order.is_valid():
        services.place_order(**order.cleaned_data)
        return redirect("home")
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
        "customers": Customer.objects.order_by("-pk")[:10],
        "orders": Order.objects.order_by("-pk")[:10],
    }
    return render(request, "shop/home.html", context)
